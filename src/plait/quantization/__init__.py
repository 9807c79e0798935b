"""From a trained model to one that runs in 8-bit integers."""
