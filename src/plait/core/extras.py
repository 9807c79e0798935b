"""Packages that only some features need."""

import importlib
from typing import Any

from plait.core.errors import Unsupported


def require(package: str, extra: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise Unsupported(
            f"this needs the package {package}; in Plait's folder, run: pip install '.[{extra}]'"
        ) from error
