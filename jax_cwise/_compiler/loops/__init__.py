"""Plans one kernel for a loop whose rows never meet, with a thread for each row.

`passes` lists the passes. They make a `nest` of the loop, settle its `border` with its
`surroundings`, find its `rows` and their `shards`, and `unroll` one row's work into a `program`.
That is what a `thread` writes as it follows the `rules` of primitives. `tidy` improves the program,
`verifier` checks it, `limits` and `cost` judge it, and `source` and `call` make it a `plan`.
"""
