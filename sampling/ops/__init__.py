"""Everything that JAX traces: the sampling step and its stages."""
