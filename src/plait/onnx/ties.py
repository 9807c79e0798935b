"""What reading and writing agree on about a weight that has several uses."""

from plait.nn import Parameter

# The metadata that lists the initializers which are tied on purpose.
TIED = "tied"
# These operators only rearrange or cast their first input. A use of the result is a use of it.
MOVES = frozenset(
    "Identity Transpose Reshape Flatten Squeeze Unsqueeze Expand Cast CastLike".split()  # noqa: SIM905
)


class Undecided(Parameter):
    """A parameter whose `initializer` may be one tied weight, or several that were equal."""

    initializer: str
