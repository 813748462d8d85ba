"""The stages in which a graph's work runs: kernels of regions, and what is left to XLA."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jax_cwise._compiler.ir.graph import Value
from jax_cwise._compiler.ir.printer import Printer
from jax_cwise._compiler.leaves.codegen import patterns
from jax_cwise._compiler.leaves.codegen.call import Place
from jax_cwise._compiler.leaves.codegen.patterns import Pattern
from jax_cwise._compiler.leaves.codegen.program import MAX_PARTIAL_TOTALS, LeafProgram
from jax_cwise._compiler.leaves.work import Read, Work
from jax_cwise._compiler.reasons import Reason
from jax_cwise._core import columns


class Folded(NamedTuple):
    """Scalars that a kernel reads as one vector, and reduces."""

    values: Sequence[Value]
    may_be_partial: bool  # The values are all of one kernel's totals, and nothing else reads them.


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """The elementwise work on one leaf that a kernel can do in one pass."""

    program: LeafProgram
    nodes: list[Work]
    leaf: Value  # An array with the size and sharding of the work.
    reads: list[Read]  # The program's arrays.
    scalars: list[Value]
    outputs: list[Value]
    totals: list[Value] = dataclasses.field(default_factory=list)
    kept: Pattern | None = None  # The axes of the totals, unless they are scalars.
    # For the outputs that are a buffer with one slab replaced, that buffer.
    updated: Mapping[Value, Value] = dataclasses.field(default_factory=dict)
    folds: Mapping[Value, Folded] = dataclasses.field(default_factory=dict)  # Some of the scalars.
    # By position, the arrays and the outputs that lie in packs.
    read_at: Mapping[int, Place] = dataclasses.field(default_factory=dict)
    written_at: Mapping[int, Place] = dataclasses.field(default_factory=dict)

    @property
    def arrays(self) -> list[Value]:
        return [read.source for read in self.reads]

    @property
    def whole_arrays(self) -> list[Value]:
        return [read.source for read in self.reads if read.is_whole]

    @property
    def other_inputs(self) -> list[Value]:
        folded = (x for fold in self.folds.values() for x in fold.values)
        return [*self.updated.values(), *(x for x in self.scalars if x not in self.folds), *folded]

    @property
    def inputs(self) -> list[Value]:
        return self.arrays + self.other_inputs

    @property
    def is_flat(self) -> bool:
        """Whether the region can see its leaf as a vector, with no need of lines and columns."""
        return self.kept is None and all(read.pattern is None for read in self.reads)

    def fits_a_kernel(self) -> bool:
        broadcasts = (read.pattern for read in self.reads)
        return (
            self.program.fits_a_kernel()
            and (self.is_flat or len(self.totals) <= MAX_PARTIAL_TOTALS)
            and patterns.grid_for(self.leaf.aval.size, broadcasts, self.kept or ()) is not None
        )


class KernelStage(NamedTuple):
    """Independent regions, in a few sets of twins."""

    work: list[Region]
    replaced: list[int]  # The launches that XLA would spend on each.

    @property
    def twins(self) -> list[list[Region]]:
        likeness = ((region.program, region.kept is None) for region in self.work)
        return [[self.work[i] for i in members] for members in columns.groups(likeness).values()]


class ScalarStage(NamedTuple):
    """Nodes that do the same to different scalars, and so can be one op on vectors."""

    work: list[Work]
    reason: Reason = Reason.SCALAR_ARITHMETIC


class XlaStage(NamedTuple):
    work: list[Work]
    reason: Reason


Stage = KernelStage | ScalarStage | XlaStage


def kernels_in(stages: Iterable[Stage]) -> list[KernelStage]:
    return [stage for stage in stages if isinstance(stage, KernelStage)]


def regions_in(stages: Iterable[Stage]) -> list[Region]:
    return [region for kernel in kernels_in(stages) for region in kernel.work]


def nodes_of_xla_in(stages: Iterable[Stage]) -> list[Work]:
    return [node for stage in stages if not isinstance(stage, KernelStage) for node in stage.work]


def partial_totals_in(stages: Iterable[Stage]) -> set[Value]:
    """Returns the totals that are only ever folded together, and so need not be finished."""
    folds = (fold for region in regions_in(stages) for fold in region.folds.values())
    return {x for fold in folds if fold.may_be_partial for x in fold.values}


class Use(NamedTuple):
    stage: int
    reader: Region | Work


class Uses:
    """The readers of each value, with their stages."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._uses: dict[Value, list[Use]] = collections.defaultdict(list)
        for number, stage in enumerate(stages):
            for reader in stage.work:
                for x in reader.inputs:
                    self._uses[x].append(Use(number, reader))

    def of(self, x: Value) -> Sequence[Use]:
        """Returns the value's uses in running order, one for each time that it is an operand."""
        return self._uses.get(x, ())

    def may_overwrite(self, x: Value, writer: Use) -> bool:
        """Returns whether the writer is the last to read `x`, and reads it element by element."""
        reads = writer.reader.reads if isinstance(writer.reader, Region) else ()
        is_last = all(use.stage < writer.stage or use == writer for use in reversed(self.of(x)))
        return is_last and all(read.is_whole for read in reads if read.source is x)


def text_of(stages: Sequence[Stage], printer: Printer) -> str:
    def line(work: Region | Work) -> str:
        if isinstance(work, Work):
            return printer.node(work)
        steps = " ".join(node.eqn.primitive.name for node in work.nodes)
        return (
            f"{printer.typed(work.outputs + work.totals)} = [{steps}]({printer.names(work.inputs)})"
        )

    def heading(stage: Stage) -> str:
        return "kernel" if isinstance(stage, KernelStage) else f"XLA  # {stage.reason.name.lower()}"

    return "\n".join("\n  ".join([heading(stage), *map(line, stage.work)]) for stage in stages)
