"""Measuring a frozen policy, with the same runner code that training uses."""
