"""Noticing when something that a user's `forward` reads has changed, so that it is traced again.

`search` finds the variables and arrays that the code can read, with the help of `code` and `names`.
`watches` remember their values, and `followed` compares them before each run.
"""
