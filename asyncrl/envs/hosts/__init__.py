"""The places where sub-envs live: processes, or tasks on the runner's loop."""
