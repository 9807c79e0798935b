"""Plain float64 NumPy oracles. They share no code with Plait."""
