"""Converts a regex to EBNF.

`syntax` parses the regex, `parser` turns the tree into a `Pattern` from `patterns`, `dfa` builds
the pattern's automaton, and `converter` writes that as grammar rules.
"""
