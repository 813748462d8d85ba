"""`jit` and `fuse`. Each part imports only those below it.

frontend   Meets JAX: traces the function, and lowers it by a plan.
passes     Drives both planners.
leaves     Plans kernels for the work that a function repeats for every leaf.
plan       What the planners hand to the front end, with the `reasons` why work stays with XLA.
loops      Plans one kernel for a loop whose rows never meet, on any target.
cuda       The target for NVIDIA's GPUs. Loops do not import it: they are given a target.
llvm       The target for CPUs.
kernel     The kernel language, and the interface of a target.
ir         The graph that a planner starts from, and what is known of each primitive.
"""
