"""Checks prompts and options against the model, for HTTP and Python alike."""
