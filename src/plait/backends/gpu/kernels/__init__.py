"""The generators of Triton source. They need neither Triton nor a GPU."""
