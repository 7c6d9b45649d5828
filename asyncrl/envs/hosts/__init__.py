"""Hosts, which run env instances: processes, or tasks on the runner's loop."""
