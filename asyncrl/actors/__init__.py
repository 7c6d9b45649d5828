"""Channels, threads and supervision for asyncio tasks. Nothing here knows about RL."""
