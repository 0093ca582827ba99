"""Quantization, as a method of each module: method.py has the protocol."""
