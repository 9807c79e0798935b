"""Timing whole training steps, beside PyTorch."""
