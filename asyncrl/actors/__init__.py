"""The parts that actors are made of. Nothing here knows about reinforcement learning."""
