"""Ready-made networks."""

from plait.models.registry import Description, create, names

__all__ = ["Description", "create", "names"]
