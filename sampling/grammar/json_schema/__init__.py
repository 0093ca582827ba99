"""Converts a JSON schema to EBNF.

`document` expands the schema into conjunctions of subschemas, and `converter` writes the rules for
each. It leaves strings and numbers to `scalars`, which builds on the `regex` package.
"""
