"""Checks the engine against references on the machine at hand."""
