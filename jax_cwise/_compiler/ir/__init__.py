"""What a planner starts from.

`inline` makes a `graph` of a jaxpr, with the `bodies` of its control flow, and `printer` shows one.
`primitives` and `parameters` hold what is known of each of JAX's, and `setting` of a jaxpr's
surroundings. `faults` is for the compiler's own mistakes.
"""
