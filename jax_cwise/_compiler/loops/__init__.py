"""Plans one kernel for a loop whose rows never meet, with a thread or a team for each row.

`passes` lists the passes. They make a `nest` of the loop, give each row its own `votes`, settle its
`border` with its `surroundings`, find its `rows`, their `shards` and the `sizes` of teams, and
`unroll` one row's work into a `program`. That is what a `thread` or a `team` writes as it follows
the `rules` of primitives. `tidy`, `branches`, `shared` and `stages` finish the program, `verifier`
checks it, `limits` and `cost` judge it, and `source` and `call` make it a `plan`.
"""
