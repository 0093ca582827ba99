"""One package for each protocol. None imports another."""
