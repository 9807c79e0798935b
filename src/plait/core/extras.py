"""Packages that only some features need."""

import importlib
from typing import Any

from plait.core.errors import Unsupported


def missing(package: str, extra: str) -> Unsupported:
    return Unsupported(
        f"this needs the package {package}; in Plait's folder, run: pip install '.[{extra}]'"
    )


def require(package: str, extra: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise missing(package, extra) from error
