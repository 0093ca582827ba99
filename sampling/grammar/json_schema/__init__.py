"""Converts a JSON schema to EBNF. `effort` is the way in.

`reader` checks the schema and respells it in one draft, `document` expands it into conjunctions of
subschemas, and `converter` writes the rules for each. It leaves members to `objects`, and strings
and numbers to `scalars`, which builds on the `regex` package.
"""
