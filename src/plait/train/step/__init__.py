"""A network's state, and the plans that train it by one step."""
