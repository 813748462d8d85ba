"""The ops on whole pytrees. `jax_cwise.tree` exports them."""
