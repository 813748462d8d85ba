"""`fuse`, in three parts.

Analysis: `flatten` makes a `graph` of a jaxpr, and `plan` schedules its `regions` and `folds`.
Code generation: `expressions` and `source` write the functor of a `program`.
Runtime: `execute` runs a plan in an `environment`, and `kernel` makes a custom call of what
`nvrtc` compiles.
"""
