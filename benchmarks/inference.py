"""Times resnet18's inference beside onnxruntime, with the same weights and threads.

python -m benchmarks.inference
"""

import io
import warnings

import numpy as np
import onnxruntime
import torch

import plait
from benchmarks import torch_models
from benchmarks.timing import race


def session(model: torch.nn.Module, x: np.ndarray) -> onnxruntime.InferenceSession:
    exported = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (torch.from_numpy(x),), exported, input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = plait.devices()[0].threads
    return onnxruntime.InferenceSession(exported.getvalue(), options)


def compare(theirs: torch.nn.Module, ours: plait.nn.Module, batch: int) -> str:
    x = plait.ops.random_normal((batch, 3, 224, 224), seed=0)
    peer = session(theirs, x)
    calls = {"ours": lambda: ours(x), "theirs": lambda: peer.run(None, {"x": x})[0]}
    np.testing.assert_allclose(calls["ours"](), calls["theirs"](), atol=1e-3)
    # onnxruntime's threads spin for a good while after a run.
    t = race(calls, rounds=7, repeats=9 if batch == 1 else 2, pause=0.3)
    mine, other = 1e3 * t["ours"], 1e3 * t["theirs"]
    return f"| {batch} | {mine:.1f} | {other:.1f} | {other / mine:.2f} |"


def main() -> None:
    theirs, ours = torch_models.create("resnet18").eval(), plait.models.create("resnet18")
    ours.load_state_dict(theirs.state_dict())
    print(f"onnxruntime {onnxruntime.__version__}\n")
    print("| batch | Plait, ms | onnxruntime, ms | speed ratio |\n|---|---|---|---|")
    for batch in 1, 16:
        print(compare(theirs, ours, batch))


if __name__ == "__main__":
    main()
