"""The fifth pass: where each value lies, be it another's buffer, a pack or a vector of scalars."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax_cwise._compiler.ir.graph import Value
from jax_cwise._compiler.ir.printer import Printer
from jax_cwise._compiler.leaves.memory import packs, vectors
from jax_cwise._compiler.leaves.memory.buffers import BufferAssignment, Within
from jax_cwise._compiler.leaves.shard import Placement
from jax_cwise._compiler.leaves.stages import Stage, Uses, text_of
from jax_cwise._compiler.leaves.work import Work, WorkGraph


class MemoryPlan(NamedTuple):
    stages: Sequence[Stage]
    taken: Mapping[Value, Value]  # For outputs of kernels, the input whose buffer each takes.
    copied: Mapping[Value, Value]  # For outputs, the argument that each must be copied over.
    within: Mapping[Work, Within]  # For the nodes that have bodies.

    def text(self, printer: Printer) -> str:
        taken = (" overwrites ".join(map(printer.name, pair)) for pair in self.taken.items())
        return "\n".join([text_of(self.stages, printer), *taken])


def assign_memory(graph: WorkGraph, placement: Placement, stages: list[Stage]) -> MemoryPlan:
    uses = Uses(stages)
    buffers = BufferAssignment(graph, stages, uses)
    stages = packs.connect(graph, placement, stages, uses)
    stages = vectors.keep_scalars_together(stages, graph.results, graph.setting)
    return MemoryPlan(stages, buffers.taken, buffers.copied, buffers.within)
