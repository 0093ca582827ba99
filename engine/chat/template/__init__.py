"""Runs a model's chat template so that all of a conversation reaches the prompt."""
