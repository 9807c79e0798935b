"""The GPU back end: generated Triton kernels, on memory and streams that PyTorch supplies."""
