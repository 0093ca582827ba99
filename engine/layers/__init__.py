"""The layers that a decoder is built from. Each holds one device's shard of its weights.

A layer's `num_valid` argument counts the leading rows that are not padding, like vLLM's
`num_actual_tokens`. The XLA layers compute every row anyway; the native CPU ones skip the padding.
"""
