"""Kernels for CUDA GPUs, in Pallas on Triton. They are imported on demand."""
