"""Plans kernels for the work that a function repeats for every leaf. Start at `passes`.

The passes hand each other a graph of `work` and then a list of `stages`, and ask `cost` what pays.
"""
