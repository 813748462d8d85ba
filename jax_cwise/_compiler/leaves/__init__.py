"""Plans kernels for the work that a function repeats for every leaf. Start at `passes`.

The front end gives it a `setting`, and sees only the `plan`, with its `reasons`. In between, the
passes hand each other a graph of `work` and then `stages`, and ask `cost` what pays.
"""
