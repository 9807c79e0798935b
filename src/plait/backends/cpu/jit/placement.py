"""Where a team's threads run, on a machine with several sockets or other memory nodes.

Threads with neighbouring numbers work on neighbouring samples, so they share a node. Linux gives a
page to the node of the thread that first writes it.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from plait.core.layout import ceil_div


class Home(NamedTuple):
    threads: range
    processors: set[int]  # It is empty if the system is left to choose.


def homes(threads: int, nodes: Sequence[set[int]]) -> list[Home]:
    """Each thread's home. Every node gets threads in proportion to its processors.

    A team that one node could hold is not bound, since it cannot know which node other jobs use.
    """
    sizes = list(map(len, nodes))
    if len(nodes) < 2 or threads <= max(sizes):
        return [Home(range(threads), set())] * threads
    ends = (ceil_div(threads * end, sum(sizes)) for end in accumulate(sizes, initial=0))
    shares = (Home(range(*own), node) for own, node in zip(pairwise(ends), nodes, strict=True))
    return [home for home in shares for _ in home.threads]
