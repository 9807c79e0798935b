"""What reading and writing agree on about a weight that has several uses."""

from plait.nn import Parameter

# The metadata that lists the initializers which are tied on purpose.
TIED = "tied"
# To use the result of one of these is to use its first input.
MOVES = frozenset(
    {"Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Cast"}
)


class Undecided(Parameter):
    """It is from an `initializer` that may be one tied weight, or several that were equal."""

    initializer: str
