"""What a run records for the monitor."""
