"""From files to a reading, which gives each of them a role. `decision.py` has the whole course."""
