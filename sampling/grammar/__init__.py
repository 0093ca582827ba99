"""Structured output: from a schema, regex, choice, grammar or tags to a mask for each token.

xgrammar matches tokens against a grammar. Its own converters for schemas and regexes let invalid
text through, so the grammar is written here. `compiler` and `matcher` face the engine,
and import xgrammar and jsonschema only once a request needs them.
"""
