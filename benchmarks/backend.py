"""Times a float32 step of timm's models through Plait's two doors, beside PyTorch's three modes.

    python -m benchmarks.backend [MODEL ...] [--rounds N] [--modes MODE ...]

The batch is 8 images of 224 pixels, and the method is that of `benchmarks.step`. The first step is
timed from the finished model on. Plait starts each with an empty cache, while `torch.compile` keeps
one cache for the whole run.
"""

import argparse
import os
import statistics
import tempfile

from benchmarks.step import PROGRAM
from benchmarks.zoo import TWENTY
from plait.backends.cpu import settings
from plait.bench.race import TORCH_MODES, race

DOORS = "backend", "from_torch"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=TWENTY)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--modes", nargs="+", choices=TORCH_MODES, default=TORCH_MODES)
    arguments, ratios = parser.parse_args(), {door: [] for door in DOORS}
    print("| model | PyTorch's best, ms | back end | `from_torch` | first step, s |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        for name in arguments.models:
            modes, threads = [*DOORS, *arguments.modes], settings.current().threads
            about = modes, arguments.rounds, threads
            results = dict(race(f"timm/{name}", *about, program=PROGRAM, cold=folder))
            best = min(arguments.modes, key=lambda mode: results[mode].milliseconds)
            time_to_beat = results[best].milliseconds
            for door in DOORS:
                ratios[door].append(time_to_beat / results[door].milliseconds)
            firsts = (
                results[mode].first_seconds for mode in (*DOORS, "compile") if mode in results
            )
            cells = [f"{time_to_beat:.0f} ({best})", *(f"{ratios[door][-1]:.2f}" for door in DOORS)]
            print(
                f"| {name} | {' | '.join(cells)} | {' / '.join(f'{t:.0f}' for t in firsts)} |",
                flush=True,
            )
    means = (f"{statistics.geometric_mean(ratios[door]):.2f}" for door in DOORS)
    print(f"| geometric mean | | {' | '.join(means)} | |")


if __name__ == "__main__":
    main()
