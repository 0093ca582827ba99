"""Tiny heads that draft tokens: their forward passes in torch, their checkpoints and training."""
