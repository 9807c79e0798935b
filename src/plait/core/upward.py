"""The few calls that go from a lower layer to a higher one.

`x + y` on a traced value means an operator, an operator that is called on arrays needs the runtime,
and taking a GPU tensor needs the back end. Those layers import the callers, so the callers look
them up by name when they first need them.
"""

import functools
import importlib
from typing import Any, Literal


@functools.cache
def module(name: Literal["ops.arithmetic", "ops", "runtime.eager", "runtime.devices"]) -> Any:
    return importlib.import_module(f"plait.{name}")
