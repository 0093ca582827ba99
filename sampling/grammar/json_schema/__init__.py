"""Converts a JSON schema to EBNF."""
