"""What one pass of a model has read, for the cache of plans to check before each run."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from plait.core.arrays import format_bytes
from plait.core.errors import Error
from plait.core.notices import notify
from plait.graph.state import State, looked_at
from plait.graph.trace import ArrayCopy, Trace
from plait.nn.following.code import span_at
from plait.nn.following.drawing import Draws, refusal
from plait.nn.following.search import Search
from plait.nn.following.watches import ArrayWatch, Watch
from plait.nn.versions import version

_SLOW_TO_COMPARE = 16 << 20


class Followed:
    """The watches of one pass. They are made before it, so that its own changes count too."""

    doubt: Error | None = None

    def __init__(self, model: object, found: Search) -> None:
        self._model, self.version, self._arrays = model, version(model), [*found.arrays.values()]
        self._watches: list[Watch | ArrayWatch] = [*found.watches, *self._arrays]
        for watch in self._arrays:
            if any(name is not None and not _is_only_measured(found, name) for name in watch.names):
                watch.remember()

    def settle(self, found: Search, copies: list[ArrayCopy], states: list[State]) -> None:
        """Decides, after the pass, which arrays are inputs and which must be compared.

        `copies` are of the arrays that operators got, and `states` were read by Python code.
        """
        if states:
            label = f"the value of {states[0]!r}"
            self._watches.append(Watch([label], lambda: [state.version for state in states]))
        own = {watch: [copy for copy in copies if watch.is_in(copy)] for watch in self._arrays}
        known = {copy.state for taken in own.values() for copy in taken}
        has_others = any(copy.state.shape and copy.state not in known for copy in copies)
        for watch, taken in own.items():
            # Outside forward, `v - MEAN` may also have run in NumPy and made an unknown array.
            is_unclear = has_others and any(copy.code.co_name != "forward" for copy in taken)
            if taken and not is_unclear and all(_is_handed_on(found, x, own) for x in watch.names):
                watch.make_an_input(taken)
            elif taken:
                watch.remember()
            if watch.contents and len(watch.contents) > _SLOW_TO_COMPARE:
                notify(
                    f"forward may read {watch.label}, so its {format_bytes(len(watch.contents))} "
                    "are compared before every step. If it never changes, set its "
                    "flags.writeable to False"
                )
        self._arrays = [watch for watch in self._arrays if watch.copies]

    def is_current(self) -> bool:
        return not any(watch.change() for watch in self._watches)

    def refresh(self) -> None:
        for watch in self._arrays:
            watch.refresh()

    def cause(self) -> str | None:
        then, now = dict(self.version), dict(version(self._model))
        own = (name for name in then | now if then.get(name) != now.get(name))
        return next(own, None) or next(filter(None, (x.change() for x in self._watches)), None)


def _is_only_measured(found: Search, name: str) -> bool:
    return bool(uses := found.names.uses[name]) and all(use.only_measures for use in uses)


def _is_handed_on(found: Search, name: str | None, own: dict[ArrayWatch, list[ArrayCopy]]) -> bool:
    """Whether each use of the name was seen to pass the array straight to an operator."""
    seen = {
        (copy.code, span_at(copy.code, copy.offset))
        for watch, copies in own.items()
        for copy in copies
        if name in watch.names
    }
    uses = (use for use in found.names.uses[name] if not use.only_measures)
    takers = Counter((use.code, taker) for use in uses for taker in use.takers)
    return bool(takers) and all(x in seen and x[1] and n == 1 for x, n in takers.items())


@contextmanager
def following(model: object, now: Trace) -> Iterator[None]:
    """Follows what the model reads while the block traces it, and adds that to the trace."""
    found = Search.of(model)
    followed, draws, now.copies = Followed(model, found), Draws(found), []
    token = looked_at.set(read := list[State]())
    try:
        with draws.watching() if found.codes else nullcontext():
            yield
    except Error as error:
        # Drawn numbers are often float64, and the error about that would mislead.
        if draws.certain:
            raise refusal(draws.certain) from error
        raise
    finally:
        looked_at.reset(token)
        copies, now.copies = now.copies, None
    followed.settle(found, copies, read)
    # A pass that has changed what it reads, such as by making a layer, is traced again anyway.
    if draws.possible and not followed.cause():
        if draws.certain:
            raise refusal(draws.certain)
        followed.doubt = refusal(draws.possible)
    now.followed.append(followed)
