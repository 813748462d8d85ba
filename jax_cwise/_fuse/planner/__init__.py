"""From a jaxpr to a `plan`, for it and for its `bodies`, in a `setting`.

1. `flatten` makes a `graph` of the jaxpr, with `kinds` and `accesses` to sort its equations, and
   `rewrites` and `copies` to put more of them within a kernel's reach.
2. `placement` finds how arrays are sharded, with `guesses` on Auto axes.
3. `schedule` makes `stages` of the `regions` and `folds` in each of the graph's `levels`. It asks
   `savings` which are worth a kernel, and cuts kernels into `batches` by the `lifetimes` of
   their arrays. Then `scalars` gathers the arithmetic between the kernels. Both kinds of work
   get their programs from `naming`.
4. `buffers` chooses what each kernel overwrites, and `packs` points kernels at packed leaves.
5. The `verifier` checks the result. `faults` has the check of each step of the first pass.

`calls` hands each kernel to the code generator. `estimates` guesses how long the result will take.
"""
