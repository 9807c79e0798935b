"""What PyTorch runs in a benchmark. Only its own processes import this."""
