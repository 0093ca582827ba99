"""Benchmarks that need no HTTP: the engine beside the limits of its device, and the sampler."""
