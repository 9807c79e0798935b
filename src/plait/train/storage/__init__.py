"""What a run keeps on disk, and the weights that it may start from."""
