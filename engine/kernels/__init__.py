"""Kernels written for one kind of chip."""
