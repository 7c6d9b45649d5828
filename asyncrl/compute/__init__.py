"""Devices, threads, kernels and gradient steps. Every trick for speed, and private torch call, is here."""
