"""Runners outside the trainer's process. The runner code is the same, and so are the bytes that it sends."""
