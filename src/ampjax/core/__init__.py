"""The graph that passes edit, and the one walker that turns it back into JAX calls."""
