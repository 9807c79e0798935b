"""Plait beside its peers. See docs/performance.md."""
