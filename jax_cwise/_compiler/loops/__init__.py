"""Plans one kernel for a loop whose rows never meet, with a thread for each row.

`passes` lists the passes. They make a `nest` of the loop, settle its `border` with the program
round it, find its `rows` and their `shards`, and `unroll` one row's work into a scalar `program`.
That is what a `thread` writes as it follows the `rules` of primitives. `tidy` improves the program,
`verifier` checks it, `cost` judges it, and `source` writes it out. The result is in `plan`.
"""
