"""Decoding JPEG files that are in memory, on the CPU or a GPU."""
