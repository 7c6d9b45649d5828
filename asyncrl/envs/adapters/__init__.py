"""One adapter for each kind of env, which joins it to the shared buffers."""
