"""Operators that span processes. They say what moves; `plait.dist` moves it."""
