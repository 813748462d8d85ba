"""Generates a kernel from a `call`, which lists leaves with their `program` and `patterns`.

1. `spans` joins neighbours in a pack. `tiling` chooses each leaf's traversal and blocks.
2. `jobs` describes each leaf to the kernel in a record, and `table` puts those into launches.
3. `source` writes the kernel round the `visitors` of its traversals.
"""

from jax_cwise._compiler.cuda.launch import BufferGroup, Kernel
from jax_cwise._compiler.leaves.codegen import source
from jax_cwise._compiler.leaves.codegen.call import Call
from jax_cwise._compiler.leaves.codegen.jobs import Jobs
from jax_cwise._compiler.leaves.codegen.table import Launches


def generate(call: Call) -> Kernel:
    jobs = Jobs(call)
    launches, scratch = Launches(jobs), jobs.scratch if len(jobs.passes) > 1 else None
    return Kernel(
        source.write(call, launches),
        jobs.threads,
        launches.argument_words,
        launches.launches,
        BufferGroup(jobs.scalars, [*jobs.vectors, scratch] if scratch else jobs.vectors),
        jobs.leaves,
        jobs.aliases,
        scratch,
    )
