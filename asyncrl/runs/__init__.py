"""One training run: its actors, its counters, its folder, and the consumers of its events."""
