"""The public interface as text. `python -m tests.interface.listing` rewrites the snapshot."""

import ast
import functools
import inspect
import re
import textwrap
from pathlib import Path

import typer

import plait
from plait.cli.app import app

SNAPSHOT = Path(__file__).with_name("snapshot.txt")
_SPECIAL = re.compile(
    r"__(call|enter|len|iter|getitem|array|dlpack|neg|pow|r?(add|sub|mul|truediv|matmul))__"
)

# Plait's own modules use these, so they have no underscore. No page shows them to users.
_INTERNAL = {
    "Checkpoint": "apart content graph graph_model history input_shape model_name position "
    "predictor record settings stored takes_ready_inputs trained_state training",
    "Dataset": "loaded_from loaded_splits",
    "DeviceArray": "region",
    "Network": "evaluate_in_full fused step_in_full train_state",
    "Observer": "after_validation_batch wants",
    "Optimizer": "CHECKS by_parameter check for_parameter lr_state moments rate "
    "record_one record_update rule settings version",
    "Memory": "count store",
    "Metrics": "amounts",
    "Prediction": "cells",
    "Suspect": "cell",
    "Parameter": "shard",
    "Plain": "operator",
    "Plan": "dataflow executable followed states who",
    "Preprocessing": "frame may_change prepared read restored scale stored suited_to",
    "Random": "offset",
    "Run": "apply_waiting_gradients batches confer end_epoch has_stalled is_complete "
    "is_stopping options position record average averaged criterion is_scored merit output "
    "sample_losses samples_per_second settings shift steps supply take_step taking task validated "
    "validation where",
    "RunFolder": "check_usable finish for_events save",
    "RunLog": "end recorder",
    "Split": "hashes labels_of name whole_mask",
    "State": "accepts former gpu_copy host_address loads note_write spec version",
    "StepResult": "gradients plan planning_seconds sample_losses seconds times",
    "Stream": "gpu",
    "Value": "order trace type",
}
# Plait returns these, or they are bases of its own. Their constructors are not public.
_RETURNED = {
    *(plait.Checkpoint, plait.Device, plait.DeviceArray, plait.Epoch, plait.Event, plait.Graph),
    *(plait.Inspection, plait.LayerSummary, plait.Metrics, plait.Plan, plait.Pretrained),
    *(plait.Spec, plait.Summary, plait.TensorStatistics, plait.Value, plait.optim.Memory),
    *(plait.Explanation, plait.Prediction, plait.Report, plait.Suspect),
    *(plait.GraphNode, plait.GraphValue, plait.models.Description, plait.Run, plait.StepResult),
}


def signature(function, hidden=()):
    """Names, kinds and defaults: what a caller depends on. Annotations may change."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls", *hidden) and not parameter.name.startswith("_")
    ]
    return re.sub(r"<(?:function|class) '?([\w.]+).*?>", r"\1", str(inspect.Signature(parameters)))


@functools.cache
def _attributes(cls):
    """Those of its instances too."""
    names = set(dir(cls))
    for base in (base for base in cls.__mro__ if base.__module__.startswith("plait")):
        names |= set(inspect.get_annotations(base))
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base)))):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                names |= {node.attr} if isinstance(node.ctx, ast.Store) else set()
    return names


def _members(path, cls, public):
    bases = [base for base in cls.__mro__[1:] if base in public or base.__module__ == "builtins"]
    nearest = [
        base.__name__
        for base in bases
        if not any(issubclass(b, base) for b in bases if b is not base) and base is not object
    ]
    internal = " ".join(_INTERNAL.get(base.__name__, "") for base in cls.__mro__).split()
    made = (
        signature(cls.__init__, internal)
        if inspect.isfunction(cls.__init__) and cls not in _RETURNED
        else ""
    )
    yield f"class {path}{made}" + (f" is a {', '.join(nearest)}" if nearest else "")
    for name in sorted(_attributes(cls).difference(*map(_attributes, bases))):
        is_hidden = name.startswith("_") or name in internal
        if not is_hidden or _SPECIAL.fullmatch(name):
            member = getattr(cls, name, None)
            yield f"{path}.{name}{signature(member) if inspect.isroutine(member) else ''}"


def _exported(module):
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.ismodule(member):
            yield from _exported(member)
        else:
            yield f"{module.__name__}.{name}", member


def exported():
    return dict(sorted(_exported(plait)))


def _names():
    classes = [member for member in exported().values() if inspect.isclass(member)]
    for path, member in exported().items():
        if inspect.isclass(member):
            yield from _members(path, member, classes)
        else:
            yield path + (signature(member) if callable(member) else "")


def _commands():
    group = typer.main.get_command(app)
    for name, command in [("", group), *sorted(group.commands.items())]:
        start = f"$ plait {name}".strip()
        yield start + "".join(
            f" {p.name.upper()}{'...' * (p.nargs < 0)}"
            for p in command.params
            if p.param_type_name == "argument"
        )
        for p in command.params:
            if p.param_type_name == "option" and not p.hidden:
                value = "" if p.is_flag else " VALUE" + "..." * p.multiple
                default = "" if p.is_flag or p.default is None else f" = {p.default}"
                yield f"{start} {'/'.join(p.opts + p.secondary_opts)}{value}{default}"


def lines():
    return [*_names(), *_commands()]


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(lines()) + "\n")
