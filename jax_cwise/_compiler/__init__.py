"""`jit` and `fuse`. Each part imports only those below it.

frontend   Meets JAX: traces the function, and lowers it by a plan.
leaves     Plans kernels for the work that a function repeats for every leaf.
loops      Plans one kernel for a loop whose rows never meet.
ir         The graph that a planner starts from, and what is known of each primitive.
cuda       Compiles generated source, and calls it.
"""
