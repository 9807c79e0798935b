"""Following what a user's `forward` reads from outside, so that no cached plan goes stale."""
