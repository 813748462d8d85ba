"""From a user's function to a primitive, and from that to a lowered program.

Tracing: `api` and `jit` trace a function into the `primitive`, with the help of `calls`,
`nnx` and `sharing`. `changes` and `lost_updates` notice what tracing would lose.

Lowering: `lowering` has a plan made from what the `caller` says of the arguments. `execute` runs
it in an `environment`, with its `loops`, and with a kernel on each of the `shards`. `repeats`
guards the results, and `graphs` chooses XLA's settings. `explain` gives the same plan its
`wording`, and `packs` gives a lone `pack` or `unpack` a plan.
"""
