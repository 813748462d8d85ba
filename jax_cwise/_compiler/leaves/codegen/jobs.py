"""Makes a job of each leaf of a call: the blocks that it takes, and the record that they read.

Where several blocks share a total, each writes a partial one. A job in a second pass combines
those, as one more leaf whose program only reduces.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_cwise._compiler.cuda import records
from jax_cwise._compiler.cuda.launch import BufferGroup
from jax_cwise._compiler.cuda.records import Address, Buffer, Count, Field, Record
from jax_cwise._compiler.cuda.scalars import C_TYPES
from jax_cwise._compiler.leaves.codegen import patterns, spans, tiling
from jax_cwise._compiler.leaves.codegen.call import Call, Leaf, Place, Twins, packs_of
from jax_cwise._compiler.leaves.codegen.patterns import ALL_AXES, Grid, GridAxes
from jax_cwise._compiler.leaves.codegen.program import LeafProgram
from jax_cwise._compiler.leaves.codegen.tiling import Cut, Tiling, Traversal
from jax_cwise._core import dtypes, native

_MANY_BLOCKS = 2048  # With more, longer parts leave fewer partial totals and lose nothing.


class Variant(NamedTuple):
    """Jobs of one variant run the same code."""

    twins: int | None  # Their position in the call, or None in the second pass.
    program: LeafProgram
    accesses: tuple[GridAxes, ...]  # For each array.
    tiling: Tiling
    has_size: bool = True  # False if the leaf's size is symbolic.


class Job(NamedTuple):
    variant: Variant
    blocks: int
    record: Record


class _Shaped(NamedTuple):
    """A leaf with its grid and its tiling, before it has buffers."""

    leaf: Leaf
    variant: Variant
    grid: Grid
    kept: GridAxes


class Jobs:
    """All the jobs of a call.

    Attributes:
      passes: The jobs of the first pass, and those of the second if there is one.
      shared: The record of what a set of twins has in common.
      scalars, vectors, scratch, leaves: The call's buffers. Each pack counts as a last leaf.
      aliases: For operands, the results that take their place.
    """

    def __init__(self, call: Call) -> None:
        self.shared: list[Field] = []
        self.scalars: list[Buffer] = []
        self.vectors: list[Buffer] = []
        self.scratch = Buffer(np.dtype(np.uint8), (0,))
        self.leaves: list[BufferGroup] = []
        self.aliases: dict[Buffer, Buffer] = {}
        self._packs = {pack: Buffer(pack.dtype, (pack.size,)) for pack in packs_of(call)}
        self._first: list[Job] = []
        self._second: list[Job] = []

        shaped = [
            [leaf and _shape(number, twins, leaf) for leaf in spans.join(twins)]
            for number, twins in enumerate(call)
        ]
        every = [x for leaves in shaped for x in leaves if x]
        only_maps = all(x.variant.tiling.traversal is Traversal.MAP for x in every)
        has_folds = any(twins.program.folds for twins in call)
        block = native.REDUCE_THREADS
        self.threads = tiling.MAP_THREADS if only_maps and not has_folds else block
        for number, (twins, leaves) in enumerate(zip(call, shaped, strict=True)):
            self._add_twins(number, twins, leaves)
        for pack, operand in self._packs.items():
            results = [dataclasses.replace(operand)] if pack.is_written else []
            self.leaves.append(BufferGroup([operand], results))
            self.aliases.update(zip([operand], results, strict=False))
        self.passes = [jobs for jobs in (self._first, self._second) if jobs]

    def _add_twins(self, number: int, twins: Twins, leaves: Sequence[_Shaped | None]) -> None:
        program, count = twins.program, len(leaves)
        folded = {total.operand for total in program.folds}
        per_leaf: dict[int, Buffer] = {}
        for k in twins.passed:
            shape = (count,) if k in twins.per_leaf else None if f"s{k}" in folded else ()
            self.scalars.append(buffer := Buffer(program.scalars[k], shape))
            if k in twins.per_leaf:
                per_leaf[k] = buffer
            else:
                self.shared.append(records.pointer(f"s{k}_of_{number}", buffer))
            if shape is None:
                self.shared.append(Field("Index", f"length_of_s{k}_of_{number}", Count(buffer)))
        vectors = [Buffer(dtype, (0,)) for dtype in twins.vector_dtypes]
        self.vectors += vectors

        rounds = _rounds_in_a_part(twins, list(filter(None, leaves)))
        for position, shaped in enumerate(leaves):
            if shaped is None:
                self.leaves.append(BufferGroup([], []))
                continue
            buffers = _buffers_of(program, shaped)
            self._add_buffers(program, shaped.leaf, buffers)
            record = self._array_fields(program, shaped.leaf, buffers)
            record += [records.pointer(f"s{k}", x, position) for k, x in per_leaf.items()]
            size = shaped.leaf.size
            if not shaped.variant.has_size:
                size = Count((buffers.operands or buffers.results)[0])
            if shaped.variant.tiling.traversal is Traversal.MAP:
                chunk = self.threads * shaped.variant.tiling.lanes * shaped.variant.tiling.vectors
                blocks, fields = math.ceil(size / chunk), [Field("Index", "size", size)]
            else:
                cut = _cut(shaped.variant.tiling, shaped.grid, rounds)
                grid = shaped.grid if shaped.variant.has_size else Grid(1, 1, size)
                blocks, fields = cut.blocks, _grid_fields(grid, cut)
                totals = vectors or buffers.results[len(program.outputs) :]
                fields += self._total_fields(twins, shaped, cut, totals) if totals else []
            self._first.append(Job(shaped.variant, blocks, record + fields))

    def _add_buffers(self, program: LeafProgram, leaf: Leaf, buffers: BufferGroup) -> None:
        slabs = {x.position: i for i, x in enumerate(program.slabs_written, len(program.arrays))}
        for output, operand in {**leaf.in_place, **slabs}.items():
            self.aliases[buffers.operands[operand]] = buffers.results[output]
        operands = [x for k, x in enumerate(buffers.operands) if k not in leaf.read_at]
        results = [x for k, x in enumerate(buffers.results) if k not in leaf.written_at]
        self.leaves.append(BufferGroup(operands, results))

    def _array_fields(self, program: LeafProgram, leaf: Leaf, buffers: BufferGroup) -> list[Field]:
        def pointer(name: str, alone: Buffer, place: Place | None) -> Field:
            buffer, offset = (self._packs[place.pack], place.offset) if place else (alone, 0)
            assert place is None or offset + math.prod(alone.shape) <= place.pack.size
            return records.pointer(name, buffer, offset, is_const=name.startswith("a"))

        arrays = enumerate(buffers.operands[: len(program.arrays)])
        outputs = enumerate(buffers.results[: len(program.outputs)])
        fields = [pointer(f"a{k}", x, leaf.read_at.get(k)) for k, x in arrays]
        fields += [pointer(f"r{k}", x, leaf.written_at.get(k)) for k, x in outputs]
        names = [f"a{slab.position}" for slab in program.slabs_read]
        names += [f"r{slab.position}" for slab in program.slabs_written]
        counts = zip(names, leaf.slabs, strict=True)
        fields += [Field("Index", f"slabs_of_{x}", n) for x, n in counts]
        return fields + ([Field("Index", "slab_size", leaf.size)] if names else [])

    def _total_fields(
        self, twins: Twins, shaped: _Shaped, cut: Cut, totals: Sequence[Buffer]
    ) -> list[Field]:
        """Returns where the first pass writes its totals, and adds a second pass if needed."""
        grid, wanted = shaped.grid, shaped.grid.size_of(shaped.kept)
        is_by_lines = shaped.variant.tiling.traversal is Traversal.LINES
        found = cut.parts * grid.size_of("bl" if is_by_lines else "bc")
        if shaped.leaf.kept is None:
            places = [_extend(x, found if twins.unfinished else 1) for x in totals]
        else:
            places = list(map(Address, totals))
        if found == wanted or twins.unfinished:
            return _writing(places, is_final=True)

        wide = tuple(map(dtypes.wide, twins.program.total_dtypes))
        lengths = (math.ceil(found * x.itemsize / native.VECTOR_BYTES) for x in wide)
        partials = [_extend(self.scratch, vectors * native.VECTOR_BYTES) for vectors in lengths]
        if "c" in shaped.kept:
            grid = Grid(wanted // grid.columns, found // wanted, grid.columns)
        else:
            grid = Grid(1, wanted, found // wanted)
        program, accesses = _finishing(twins.program), (ALL_AXES,) * len(wide)
        tiled = tiling.tile(program, grid, accesses, "bc" if "c" in shaped.kept else "bl")
        whole = _cut(tiled, grid, None)
        pointers = (f"const {C_TYPES[dtype]}*" for dtype in wide)
        record = [Field(pointer, f"a{k}", partials[k]) for k, pointer in enumerate(pointers)]
        record += _grid_fields(grid, whole) + _writing(places, is_final=True)
        self._second.append(Job(Variant(None, program, accesses, tiled), whole.blocks, record))
        return _writing(partials, is_final=False)


def _shape(number: int, twins: Twins, leaf: Leaf) -> _Shaped:
    program = twins.program
    grid = patterns.grid_for(leaf.size, leaf.patterns, leaf.kept or ())
    assert grid is not None, "the planner has checked it"
    accesses = tuple(ALL_AXES if x is None else grid.axes_of(x) for x in leaf.patterns)
    kept = grid.axes_of(leaf.kept or ())
    is_a_scalar = leaf.shape == () and not program.totals
    tiled = tiling.for_one_element() if is_a_scalar else tiling.tile(program, grid, accesses, kept)
    variant = Variant(number, program, accesses, tiled, isinstance(leaf.size, int))
    return _Shaped(leaf, variant, grid, kept)


def _rounds_in_a_part(twins: Twins, leaves: Sequence[_Shaped]) -> int:
    """Short parts are quickest, unless they alone would make a second pass necessary."""
    by_lines = [x for x in leaves if x.variant.tiling.traversal is Traversal.LINES]
    rounds = [tiling.rounds_of_a_line(x.variant.tiling, x.grid.columns) for x in by_lines]
    if not twins.program.totals:
        return 1
    if max(rounds, default=0) <= tiling.MOST_ROUNDS and not twins.unfinished:
        return tiling.MOST_ROUNDS
    work = sum(n * x.grid.size_of("bl") for n, x in zip(rounds, by_lines, strict=True))
    return int(np.clip(work / _MANY_BLOCKS, 1, tiling.MOST_ROUNDS))


def _cut(tiled: Tiling, grid: Grid, rounds: int | None) -> Cut:
    if tiled.traversal is Traversal.LINES:
        return tiling.cut_lines(tiled, grid, rounds)
    return tiling.cut_columns(tiled, grid, may_have_parts=rounds is not None)


def _finishing(program: LeafProgram) -> LeafProgram:
    """Returns the program that combines another's wide partial totals, and narrows them."""
    wide = tuple(map(dtypes.wide, program.total_dtypes))
    totals = tuple(total._replace(operand=f"a{k}") for k, total in enumerate(program.totals))
    return LeafProgram(wide, (), (), (), totals)


def _buffers_of(program: LeafProgram, shaped: _Shaped) -> BufferGroup:
    leaf, lengths = shaped.leaf, iter(shaped.leaf.slabs)
    shapes: list[Any] = [
        leaf.shape if axes == ALL_AXES else (shaped.grid.size_of(axes),)
        for axes in shaped.variant.accesses
    ]
    for slab in program.slabs_read:
        shapes[slab.position] = (next(lengths), *leaf.shape)
    operands = list(map(Buffer, program.arrays, shapes))
    results = [Buffer(dtype, leaf.shape) for dtype in program.output_dtypes]
    for slab in program.slabs_written:
        results[slab.position].shape = (next(lengths), *leaf.shape)
        operands.append(dataclasses.replace(results[slab.position]))
    if leaf.kept is not None:
        results += [Buffer(dtype, (patterns.size_of(leaf.kept),)) for dtype in program.total_dtypes]
    return BufferGroup(operands, results)


def _grid_fields(grid: Grid, cut: Cut) -> list[Field]:
    return [
        Field("Index", "lines", grid.batches * grid.lines),
        Field("Index", "batch_lines", grid.lines),
        Field("Index", "cols", grid.columns),
        Field("unsigned", "parts", cut.parts),
        Field("unsigned", "part_size", cut.part_size),
        Field("unsigned short", "log2_team", cut.team.bit_length() - 1),
    ]


def _writing(places: Sequence[Address], is_final: bool) -> list[Field]:
    """Returns the fields that say where totals go. Partial totals have wide dtypes."""
    pointers = (Field("void*", f"t{k}", place) for k, place in enumerate(places))
    return [*pointers, Field("unsigned short", "is_final", int(is_final))]


def _extend(vector: Buffer, elements: int) -> Address:
    """Makes room for more elements at the vector's end, and returns their address."""
    (length,) = vector.shape
    vector.shape = (length + elements,)
    return Address(vector, length * vector.dtype.itemsize)
