"""Devices, layers and gradient steps: the tricks for speed, and the private torch calls that they need."""
