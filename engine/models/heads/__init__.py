"""Heads that draft tokens from the hidden states of the model that they were trained on."""
