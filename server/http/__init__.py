"""Responses, errors and size limits, in no protocol's form."""
