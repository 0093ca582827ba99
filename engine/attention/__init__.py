"""Attention over a paged cache, behind one ragged interface."""
