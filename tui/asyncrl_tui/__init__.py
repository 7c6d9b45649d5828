"""`asyncrl-monitor`: a live view of a run, made from its folder alone."""
