"""Env runners: they act for their sub-envs, and record the episodes."""
