"""Times inference beside OpenVINO and onnxruntime, which get Plait's own export of each model.

    python -m benchmarks.inference [NETWORK ...] [--precisions TYPE ...]

All have the same weights, threads and float32 images. In int8 every layer is quantised, and the
peers get the QDQ file. onnxruntime has no bfloat16 convolution.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnxruntime
import openvino

import plait
from benchmarks.timing import race

NETWORKS, BATCHES = ("resnet18", "resnet50", "mobilenet_v2"), (1, 16)
# OpenVINO's name for the type of what is not quantised, and how far two results may differ.
PRECISIONS = {"float32": ("f32", 1e-3), "bfloat16": ("bf16", 0.2), "int8": ("f32", 0.2)}
THREADS = plait.devices()[0].threads
SAMPLE = 3, 224, 224


def in_openvino(file: Path, x: np.ndarray, precision: str) -> Callable[[], np.ndarray]:
    core = openvino.Core()
    model = core.read_model(file)
    model.reshape(x.shape)
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": THREADS,
        "INFERENCE_PRECISION_HINT": PRECISIONS[precision][0],
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(x, share_inputs=True, share_outputs=True)[0]


def in_onnxruntime(file: Path, x: np.ndarray) -> Callable[[], np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(file, options)
    return lambda: session.run(None, {"input": x})[0]


def prepared(name: str, precision: str) -> plait.nn.Module:
    """A step that changes no weight gives batch norm the statistics that keep activations alive."""
    plait.seed(0)
    model, x = plait.models.create(name), plait.ops.random_normal((2, *SAMPLE), seed=0)
    net = plait.Network(model, optimizer=plait.optim.SGD(0.0), warm_up_batch_norm=True)
    net.forward(x, np.zeros(len(x), int))
    return plait.quantize(model, x, tolerance=None) if precision == "int8" else model


def milliseconds(name: str, precision: str, file: Path) -> Iterator[tuple[int, dict[str, float]]]:
    model = prepared(name, precision)
    plait.onnx.save(model, file, SAMPLE)
    net = plait.Network(model, precision=None if precision == "int8" else precision)
    for batch in BATCHES:
        x = plait.ops.random_normal((batch, *SAMPLE), seed=1)
        calls = {"Plait": lambda x=x: net.predict(x), "OpenVINO": in_openvino(file, x, precision)}
        calls |= {} if precision == "bfloat16" else {"onnxruntime": in_onnxruntime(file, x)}
        ours, *others = (np.array(call()) for call in calls.values())
        for other in others:
            assert (ours - other).std() <= PRECISIONS[precision][1] * ours.std()
        # The peers' threads spin for a good while after a run.
        seconds = race(calls, rounds=9, repeats=15 if batch == 1 else 2, pause=0.2)
        yield batch, {peer: 1e3 * time for peer, time in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="*", default=NETWORKS)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    arguments = parser.parse_args()
    print(f"OpenVINO {openvino.__version__}, onnxruntime {onnxruntime.__version__}\n")
    print("| type | network | batch | Plait, ms | over OpenVINO | over onnxruntime |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for precision in arguments.precisions:
            ratios = []
            for name in arguments.networks:
                for batch, times in milliseconds(name, precision, Path(folder, "model.onnx")):
                    ours = times.pop("Plait")
                    ratios.append([time / ours for time in times.values()])
                    cells = " | ".join(f"{ratio:.2f}" for ratio in ratios[-1])
                    print(f"| {precision} | {name} | {batch} | {ours:.1f} | {cells} |", flush=True)
            means = (statistics.geometric_mean(own) for own in zip(*ratios, strict=True))
            print(f"| {precision} | geometric mean | | | {' | '.join(f'{x:.2f}' for x in means)} |")


if __name__ == "__main__":
    main()
