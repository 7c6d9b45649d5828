"""Saving a run, and coming back to it."""
