"""Turns arguments that a model did not write as JSON into JSON."""
