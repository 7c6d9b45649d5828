"""Building, hosting and supervising sub-envs. Runners see all of it through `pool.EnvPool`."""
