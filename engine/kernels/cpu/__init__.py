"""The native CPU kernels. Each header has a Python file of the same name, with its JAX calls."""
