"""Parses a regex, and converts it to EBNF."""
