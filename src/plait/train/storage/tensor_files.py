"""Reading safetensors files."""

import os
from pathlib import Path

import safetensors

from plait.core.arrays import Array
from plait.core.dtypes import bfloat16
from plait.core.errors import DataError


def read_tensors(file: Path) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays and the metadata."""
    if not os.path.isfile(file):
        raise DataError(f"{file}: there is no such run folder or file")
    try:
        with file.open("rb") as raw:
            start = raw.read(9)
        if start.startswith((b"PK\3\4", b"\x80")) and not start.endswith(b"{"):
            raise DataError(
                f"{file}: this is a pickle, which could run code; convert it to safetensors"
            )
        with safetensors.safe_open(file, "numpy") as stored:
            names = stored.keys()
            if any(stored.get_slice(name).get_dtype() == "BF16" for name in names):
                bfloat16()  # Teaches NumPy the type.
            return {name: stored.get_tensor(name) for name in names}, stored.metadata() or {}
    except PermissionError as error:
        raise DataError(f"{file}: {error.strerror or error}") from error
    except (OSError, AttributeError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise DataError(f"{file}: it is damaged, or not a safetensors file ({error})") from error
