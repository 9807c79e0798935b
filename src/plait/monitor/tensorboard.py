"""A run's events in TensorBoard's format."""

import base64
import html
import io
from pathlib import Path

import numpy as np
from PIL import Image

from plait.core.errors import DataError
from plait.core.extras import require
from plait.monitor.reading import WatchedRun

# TensorBoard shows a thousand points of a curve by default.
_MOST_POINTS = 20_000


def write_event_files(run: WatchedRun) -> Path:
    """Gives the folder of the files, which replace the files of an earlier call."""
    tensorboard, folder = require("tensorboardX", "monitor"), run.folder / "tensorboard"
    try:
        folder.mkdir(exist_ok=True)
        for path in list(folder.glob("events.out.tfevents.*.plait")):
            path.unlink()
        with tensorboard.SummaryWriter(str(folder), filename_suffix=".plait") as writer:
            for name, series in run.scalars.items():
                every = slice(None, None, -(len(series.x) // _MOST_POINTS + 1))
                x, y = series.x[every][::-1], series.y[every][::-1]
                times = np.interp(x, run.clock.x, run.clock.y) if len(run.clock.x) else x * 0
                tag = name.replace(": ", "/")
                for step, value, when in zip(x.tolist(), y.tolist(), times.tolist(), strict=True):
                    writer.add_scalar(tag, value, int(step), walltime=when or None)
            for (kind, name, split), history in run.histories.items():
                for event in history if kind == "text" else ():
                    writer.add_text(name, f"<pre>{html.escape(event['text'])}</pre>", event["step"])
                for event in history if kind == "images" else ():
                    for number, image in enumerate(event["images"]):
                        content = base64.b64decode(image["data"].partition(",")[2])
                        pixels = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
                        tag = "/".join(filter(None, (name, split, str(number))))
                        writer.add_image(tag, pixels, event["step"], dataformats="HWC")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"{folder}: cannot write the event files: {error}") from error
    return folder
