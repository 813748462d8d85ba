"""Finds a loop's rows: the axes along which its work is independent.

`axes` decides which axes may be row axes, with `partial_sums` for those that are summed over.
`choice` picks among them by the `estimates`, and gives a `layout`, which the `verifier` checks.
`fission` splits a scan that needs its sums finished, and `sharding` deals rows out to devices.
"""
