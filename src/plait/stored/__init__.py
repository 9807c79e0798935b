"""A model as data: its operators and their options, recorded so that it runs without its code."""
