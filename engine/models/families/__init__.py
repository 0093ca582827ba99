"""A file for each model family: how to read its config.json, and its tensors' names."""
