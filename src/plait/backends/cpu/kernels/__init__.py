"""The CPU's kernel generators, and for each operator family the choice among them."""
