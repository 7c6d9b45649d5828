"""Reading a run folder, and what can be concluded from it. Nothing here draws."""
