"""The paged attention backends. Each takes decodes and prefill chunks in one ragged batch."""
