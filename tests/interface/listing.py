"""The public interface as text. `python -m tests.interface.listing` rewrites the snapshot."""

import dataclasses
import inspect
import re
from pathlib import Path

import typer

import plait
from plait.cli.app import app

SNAPSHOT = Path(__file__).with_name("snapshot.txt")
_SPECIAL = re.compile(
    r"__(call|enter|len|iter|getitem|array|dlpack|neg|pow|r?(add|sub|mul|truediv|matmul))__"
)


def signature(function):
    """Names, kinds and defaults: what a caller depends on. Annotations may change."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls") and not parameter.name.startswith("_")
    ]
    return re.sub(r"<(?:function|class) '?([\w.]+).*?>", r"\1", str(inspect.Signature(parameters)))


def _members(path, cls, public):
    bases = [base for base in cls.__mro__[1:] if base in public or base.__module__ == "builtins"]
    nearest = [
        base.__name__
        for base in bases
        if not any(issubclass(b, base) for b in bases if b is not base) and base is not object
    ]
    made = signature(cls.__init__) if inspect.isfunction(cls.__init__) else ""
    yield f"class {path}{made}" + (f" is a {', '.join(nearest)}" if nearest else "")
    names = set(dir(cls)) | set(getattr(cls, "_fields", ()))
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    for name in sorted(names):
        is_hidden = name.startswith("_") and not _SPECIAL.fullmatch(name)
        if not is_hidden and not any(hasattr(base, name) for base in bases):
            member = getattr(cls, name, None)
            yield f"{path}.{name}{signature(member) if inspect.isroutine(member) else ''}"


def _exported(module):
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.ismodule(member):
            yield from _exported(member)
        else:
            yield f"{module.__name__}.{name}", member


def _names():
    exported = dict(sorted(_exported(plait)))
    classes = [member for member in exported.values() if inspect.isclass(member)]
    for path, member in exported.items():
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
            if p.param_type_name == "option":
                value = "" if p.is_flag else " VALUE" + "..." * p.multiple
                default = "" if p.is_flag or p.default is None else f" = {p.default}"
                yield f"{start} {'/'.join(p.opts + p.secondary_opts)}{value}{default}"


def lines():
    return [*_names(), *_commands()]


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(lines()) + "\n")
