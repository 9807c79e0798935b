"""The CPU back end: generated vector kernels, run by a native team of threads."""
