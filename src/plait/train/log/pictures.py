"""Arrays as small pictures inside events."""

import base64
import io
from typing import Any

import numpy as np

from plait.core.arrays import Array
from plait.core.dtypes import UINT8
from plait.data.sheets import as_picture

SIDE = 112  # Of the pictures that Plait picks itself.


def as_bytes(image: Array) -> Array:
    """From bytes, or numbers from 0 to 1. Others are stretched to that."""
    if image.dtype == UINT8:
        return image
    values = np.nan_to_num(image.astype(np.float64), nan=0, posinf=1, neginf=0)
    low, high = values.min(), values.max()
    if low < -0.25 or high > 1.25:
        values = (values - low) / (high - low or 1)
    found: Array = (values.clip(0, 1) * 255).round().astype(UINT8)
    return found


def picture(image: Array, side: int, caption: str = "", **more: Any) -> dict[str, Any]:
    """From (1 or 3, H, W)."""
    shown = as_picture(as_bytes(image))
    shown.thumbnail((side, side))
    kind = "jpeg" if len(image) == 3 and max(shown.size) > 64 else "png"
    shown.save(content := io.BytesIO(), kind)
    data = base64.b64encode(content.getvalue()).decode()
    return {"data": f"data:image/{kind};base64,{data}", "caption": caption, **more}
