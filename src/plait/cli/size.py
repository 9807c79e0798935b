"""`plait size`."""

from typing import Annotated

import typer

from plait import nn
from plait.core.errors import InvalidArgument
from plait.core.tables import table


def size(
    side: Annotated[int, typer.Argument(help="The input's size along one axis.")],
    kernel: Annotated[int, typer.Option(help="The filter's size.")],
    stride: Annotated[int | None, typer.Option(help="By default 1.")] = None,
    padding: Annotated[int | None, typer.Option(help="By default 0.")] = None,
    dilation: Annotated[int | None, typer.Option(help="By default 1.")] = None,
    transposed: Annotated[bool, typer.Option("--transposed", help="Of that kind.")] = False,
    output_padding: Annotated[int | None, typer.Option(help="By default 0.")] = None,
    wanted: Annotated[int | None, typer.Option(help="Find options that give this size.")] = None,
) -> None:
    """Give a convolution's output size, or find the options that give a wanted one."""
    named = {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "output_padding": output_padding,
    }
    given = {name: value for name, value in named.items() if value is not None}
    if wanted is None:
        print(nn.output_size(side, kernel, transposed=transposed, **given))
        return
    limits = {f"max_{name}": max(given.get(name, 0), 4) for name in ("stride", "dilation")}
    found = [
        answer
        for answer in nn.find_options(side, wanted, kernel, transposed=transposed, **limits)
        if all(answer.get(name, 0) == value for name, value in given.items())
    ]
    if not found:
        hint = "; try --transposed" if wanted > side and not transposed else ""
        raise InvalidArgument(f"size: no such options turn {side} into {wanted}{hint}")
    print(table([list(found[0]), *([str(n) for n in answer.values()] for answer in found)], left=0))
