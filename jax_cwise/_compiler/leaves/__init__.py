"""Plans kernels for the work that a function repeats for every leaf. Start at `passes`.

The front end sees only the `plan`, with its `reasons`. Before that, the passes hand each other a
graph of `work` and then `stages`, and ask `cost` what pays.
"""
