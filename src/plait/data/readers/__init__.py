"""From files to a *reading*, which gives each file a role. Start at `decision.py`."""
