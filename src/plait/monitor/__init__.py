"""The live page and the report. They read a run's files, and never touch its training."""
