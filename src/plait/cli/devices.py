"""`plait devices`."""

import dataclasses
import json
from typing import Annotated

import typer

from plait.core.arrays import format_bytes
from plait.runtime import devices as runtime


def devices(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object each.")] = False,
) -> None:
    """List the devices, with their kernel targets, threads, memory and instructions."""
    for device in runtime.devices():
        memory = f"{format_bytes(device.available_bytes)} of {format_bytes(device.memory_bytes)}"
        units = "threads" if device.name == "cpu" else "multiprocessors"
        line = f"{device.description}, {device.target}, {units}: {device.threads}, {memory} free"
        line += "".join(f", {kind} on {name}" for kind, name in device.instructions.items())
        line += f", reaches {' '.join(device.peers)}" * bool(device.peers)
        print(json.dumps(dataclasses.asdict(device)) if as_json else f"{device.name}  {line}")
