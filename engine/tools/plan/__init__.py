"""Compiles the engine for a slice or a GPU on a machine that has neither."""
