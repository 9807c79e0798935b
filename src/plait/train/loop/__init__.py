"""`fit`, and the observers that watch it."""
