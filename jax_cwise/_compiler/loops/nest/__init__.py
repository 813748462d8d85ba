"""The *nest*: a loop with everything inside it, as one tree of equations.

`structure` defines it, `expand` makes it from a node, and `printer` shows it. A primitive is
supported if `labels` says what it does to axes, or if it has one of the `definitions`. `windows`
describes gathers and scatters, and `libraries` what is known of Equinox, Diffrax and `jax.random`.
`signs` proves that a body may take the eigenvectors of those definitions.

`dead_code`, `own_rows`, `accumulators`, `residuals` and `step_keys` simplify a nest. `overwrites`
and `regions` prepare the graph that holds the loops.
"""
