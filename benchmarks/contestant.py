"""A contestant of `plait.bench`, which may also be one of timm's models, or use a PyTorch door.

python -m benchmarks.contestant NETWORK {plait,backend,eager,channels_last,compile} TYPE
python -m benchmarks.contestant timm/MODEL {backend,from_torch,eager,channels_last,compile} TYPE
"""

import importlib
import sys
from functools import partial

import psutil


def main(name: str, mode: str, precision: str) -> None:
    importlib.import_module("numpy")
    before = psutil.Process().memory_info().rss
    from plait.bench import contestant, workloads

    # PyTorch by itself would not hold Plait's modules.
    foreign = (psutil.Process().memory_info().rss - before) * (
        mode not in ("backend", "from_torch")
    )
    if not name.startswith("timm/"):
        contestant.contend(name, mode, precision, foreign)
        return
    contestant.keep_freed_memory()
    import torch

    import plait
    from benchmarks import zoo
    from plait.bench.twins.steps import TwinWork

    torch.manual_seed(0)
    x, labels = torch.randn(8, 3, 224, 224), torch.randint(1000, (8,))
    model = zoo.create(name, classes=1000)[0]

    def converted():
        optimizer = plait.optim.SGD(workloads.LEARNING_RATE, momentum=workloads.MOMENTUM)
        net = plait.Network(plait.from_torch(model, x), optimizer=optimizer, precision=precision)
        return partial(net.step, x, labels)

    work = TwinWork(model, x, torch.nn.functional.cross_entropy, labels)
    make = converted if mode == "from_torch" else partial(work.step, mode, precision)
    contestant.serve(make, foreign)


if __name__ == "__main__":
    main(*sys.argv[1:])
