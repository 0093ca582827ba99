"""Quantized Hugging Face checkpoints: what config.json says of them, and their tensors' layouts."""
