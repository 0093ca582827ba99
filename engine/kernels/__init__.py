"""The CPU and GPU kernels, and the helpers that they share with the XLA code."""
