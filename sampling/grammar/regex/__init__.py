"""Converts a regex to EBNF.

`dialect` respells the regex for Python, `syntax` parses it, `parser` turns the tree into a
`Pattern` from `patterns`, `dfa` builds the pattern's automaton, and `converter` writes that as
grammar rules.
"""
