"""From an image file or a mask to the array that a model sees."""
