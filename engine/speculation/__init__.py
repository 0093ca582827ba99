"""Speculative decoding: the drafters, and the choice of how many drafts each step verifies."""
