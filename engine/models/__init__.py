"""One configurable decoder, and a short description of each family that it can run."""
