"""The native CPU kernels: their C++ source, its build, and their JAX calls in `ops.py`."""
