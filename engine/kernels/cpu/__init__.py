"""The native CPU kernels. Each file here has the JAX calls of its namesake in csrc/."""
