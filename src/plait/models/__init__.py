"""Ready-made networks."""

from plait.models.registry import create, names

__all__ = ["create", "names"]
