"""Plans that are made as a function meets new shapes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from plait.backends.cpu import settings
from plait.core.arrays import AnyArray
from plait.core.lru import Lru
from plait.core.notices import notify
from plait.core.spec import spec_of
from plait.graph import trace, tree
from plait.graph.nodes import Value
from plait.graph.trace import Reads
from plait.runtime import devices
from plait.runtime.budget import Budget
from plait.runtime.inputs import signature, to_any_array
from plait.runtime.plan import Plan
from plait.runtime.workspace import Workspace

F = TypeVar("F")
# A key keeps several plans, since a variable may switch values, as for training and validation.
_PLANS_PER_KEY, _RETRACES_TO_TELL = 3, 3


class Bound(NamedTuple, Generic[F]):
    """A plan, arrays that it fits, and the `facts` that its function found out while traced."""

    plan: Plan
    arrays: list[AnyArray]
    facts: F

    def check(self) -> None:
        """Raises now what a run would: for an array on the wrong device, or a bad label."""
        executable = self.plan.executable
        executable.check_places(self.plan.who, self.arrays)
        executable.check_ranges(self.arrays, self.plan.states)

    def allocate(self, nbytes: int, what: str) -> AnyArray:
        """Bytes on the plan's device."""
        return self.plan.executable.allocate(nbytes, what)

    def run(self) -> Any:
        return self.plan(*self.arrays)

    def run_for_the_host(self) -> Any:
        """Runs into NumPy arrays. A GPU may still be updating state when this returns."""
        plan = self.plan
        if plan.executable.gpu is None:
            return self.run()
        return plan(*self.arrays, out=plan.executable.host_results(plan.who))


def _are_alike(a: Plan, b: Plan) -> bool:
    if a.dataflow.fingerprint() != b.dataflow.fingerprint():
        return False
    pairs = zip(a.states, b.states, strict=True)
    return all(x is y or x.value.tobytes() == y.value.tobytes() for x, y in pairs)


class PlanCache:
    """The plans of a few functions. They share one workspace.

    Without a `device`, each runs where its arrays are. `budgets` limit some functions' workspaces.
    """

    def __init__(
        self, device: str | None = None, budgets: Mapping[str, Budget] | None = None
    ) -> None:
        self.device, self.budgets = device, budgets or {}
        self.versions: Any = None  # What its owner gets each call's `version` from.
        self._plans: Lru[list[tuple[Plan, Any]]] = Lru(32)
        self._latest: dict[str, list[Reads]] = {}
        self._causes = Counter[str]()
        self._workspace = Workspace()

    def bind(
        self,
        who: str,
        function: Callable[..., tuple[Any, F]],
        inputs: tuple[Any, ...],
        version: Hashable = None,
        *,
        may_trace: bool = True,
    ) -> Bound[F]:
        """`who` names the function, and `version` changes whenever its trace may.

        An input is an array, None, or a tuple of such. The function returns a pair: the values for
        the plan to compute, and any facts that hold for every run of it. Unless it `may_trace`,
        a plan that is not in the cache raises `LookupError`.
        """
        sources, structure = tree.flattened(inputs)
        arrays = [to_any_array(source, who) for source in sources]
        gpu = devices.chosen(who, self.device, arrays)
        key = who, structure, signature(arrays), version, gpu or settings.current()
        known = self._plans.get(key) or []
        for plan, facts in known:
            if all(reads.is_current() for reads in plan.followed):
                for reads in plan.followed:
                    reads.refresh()
                return Bound(plan, arrays, facts)
        if not may_trace:
            raise LookupError(who)
        found: list[F] = []

        def flat(*values: Value) -> Any:
            trace.current().is_for_a_cache = True
            results, facts = function(*tree.rebuilt(structure, values))
            found.append(facts)
            return results

        self._note_the_cause(who)
        specs, budget = list(map(spec_of, arrays)), self.budgets.get(who)
        plan = Plan(flat, specs, gpu, who=who, workspace=self._workspace, budget=budget)
        if doubt := next(filter(None, (reads.doubt for reads in plan.followed)), None):
            again = Plan(flat, specs, gpu, who=who, workspace=self._workspace)
            if not _are_alike(plan, again):
                raise doubt
        self._plans.put(key, [(plan, found[0]), *known][:_PLANS_PER_KEY])
        self._latest[who] = plan.followed
        return Bound(plan, arrays, found[0])

    def _note_the_cause(self, who: str) -> None:
        for cause in filter(None, (reads.cause() for reads in self._latest.get(who, ()))):
            self._causes[cause] += 1
            if self._causes[cause] == _RETRACES_TO_TELL:
                notify(
                    f"{who}: {cause} keeps changing, and each change has the model traced again, "
                    "which is slow. Pass it as an input, or keep it in an array that goes straight "
                    "to an operator. If forward itself changes it, move that out of forward"
                )

    def run(
        self,
        who: str,
        function: Callable[..., Any],
        inputs: tuple[Any, ...],
        version: Hashable = None,
    ) -> Any:
        """Like `bind` and a run, for a function that returns only its values and no facts."""
        return self.bind(who, lambda *own: (function(*own), None), inputs, version).run()

    def __reduce__(self) -> tuple[type[PlanCache], tuple[Any, ...]]:
        """A copy of a model must not run the original's plans."""
        return PlanCache, (self.device, self.budgets)
