"""The same work, done by other means than JAX on a GPU."""
