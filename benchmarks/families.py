"""Compares `torch.compile(backend="plait")` with PyTorch on every family of timm and torchvision.

    python -m benchmarks.families [MODEL ...]

Each model runs inference and a training pass in float64, with every parameter random. The error is
the largest among the outputs, the gradients and the running statistics.
"""

import argparse
import copy
import logging
import multiprocessing
import warnings

import torch

from benchmarks import zoo


def row(name: str) -> str:
    warnings.simplefilter("ignore")
    left = []
    handler = logging.Handler()
    handler.emit = lambda record: left.append(record.getMessage().split("run ")[1].split(", so")[0])
    logging.getLogger("plait").addHandler(handler)
    torch.manual_seed(0)
    model, usual = zoo.create(name)
    side = zoo.least_side(model, usual)
    model, x = zoo.unsettled(model).double(), torch.randn(2, 3, side, side).double()
    if any(isinstance(part, torch.nn.RNNBase) for part in model.modules()):
        left.append("recurrent layers, which `torch.compile` does not capture")
    twin = copy.deepcopy(model)
    exact = zoo.pytorch_results(twin, twin, x)
    error, _ = zoo.worst(zoo.compiled_results(model, x), exact)
    return f"| {name} | {side} | {error:.0e} | {'; '.join(left) or 'nothing'} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=zoo.FAMILIES)
    print("| model | pixels | error | left to PyTorch |\n|---|---|---|---|", flush=True)
    # A process for each model, which gets every notice afresh and gives its memory back.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["timm", "torch._dynamo", "plait.pytorch.pieces"])
    with context.Pool(1, maxtasksperchild=1) as pool:
        for name in parser.parse_args().models:
            try:
                print(pool.apply(row, [name]), flush=True)
            except Exception as error:
                print(f"| {name} | | failed: {error!r:.200} | |", flush=True)


if __name__ == "__main__":
    main()
