"""Records JAX programs."""
