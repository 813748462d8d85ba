"""One module for each op: its jnp definition, derivative rules and public function."""
