"""Decides which tokens each step computes, and which pages of the KV cache hold them."""
