"""Trying an env before a run, for `asyncrl check`."""
