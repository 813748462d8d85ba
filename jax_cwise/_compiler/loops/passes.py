"""Every pass for one loop, in order. The logger "jax_cwise.passes" shows what each of them makes.

Any pass may raise a `Refusal`, which leaves the loop to XLA.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jax_cwise._compiler.ir import faults
from jax_cwise._compiler.ir.graph import Graph, Node, Value, node_like
from jax_cwise._compiler.ir.primitives import Trait
from jax_cwise._compiler.ir.printer import Printer
from jax_cwise._compiler.ir.refusal import Obstacle, Refusal, Refusals
from jax_cwise._compiler.ir.setting import Setting
from jax_cwise._compiler.kernel import branches, dead_code, fma, verifier
from jax_cwise._compiler.kernel.language import Program
from jax_cwise._compiler.kernel.target import KernelPass, Target
from jax_cwise._compiler.loops import constants, emit, listings, profit
from jax_cwise._compiler.loops.boundary import aliases, ports
from jax_cwise._compiler.loops.boundary.surroundings import Surroundings
from jax_cwise._compiler.loops.lowering import lower
from jax_cwise._compiler.loops.nest import (
    accumulators,
    expand,
    labels,
    libraries,
    overwrites,
    own_rows,
    regions,
    residuals,
    step_keys,
    structure,
)
from jax_cwise._compiler.loops.nest.dead_code import without_dead_code
from jax_cwise._compiler.loops.rows import axes, choice, estimates, fission, sharding
from jax_cwise._compiler.loops.rows.layout import Rows
from jax_cwise._compiler.loops.rows.verifier import check_rows
from jax_cwise._compiler.loops.stopping import checks, counts, lockstep, time_limit, votes
from jax_cwise._core import dtypes

_TOO_LARGE = (
    Obstacle.TOO_LARGE,
    Obstacle.TOO_MUCH_MEMORY,
    Obstacle.TOO_MUCH_SCRATCH,
    Obstacle.TOO_WIDE,
)
_FEWEST_MEANT_AS_ROWS = 32
_CLEARLY_QUICKER = 0.85


class Context(NamedTuple):
    """What is the same for all the loops of a graph."""

    setting: Setting
    target: Target
    printer: Printer


class _Draft:
    """One loop on its way to a kernel. Each pass is a method, which returns what it has made."""

    def __init__(self, node: Node, graph: Graph[Node], context: Context) -> None:
        self.node, (self.setting, self.target, self.printer) = node, context
        self.outside = Surroundings(graph, node, self.setting)
        read = [x for x in node.outputs if self.outside.readers[x]]
        self.empties = [x for x in read if 0 in x.shape and not dtypes.is_key(x.aval.dtype)]
        self.wanted = set(read).difference(self.empties)
        self.may_replace_votes, self.earlier = True, list[Node]()

    def expand(self) -> Any:
        if self.empties and not self.wanted:
            raise Refusal(Obstacle.EMPTY, self.node)
        arrays = len(self.node.inputs + self.node.outputs)
        if (count := _equations_in(self.node) + 2 * arrays) > self.target.most_equations:
            raise Refusal(Obstacle.TOO_LONG, detail=(count, self.target.most_equations))
        expanded = expand.expand_loop(self.node, self.target.platform)
        self.loop = without_dead_code(expanded, self.wanted)
        return self.loop

    def recompute_residuals(self) -> Any:
        for forward in _forward_passes_of(self.node, self.outside.makers):
            streams = residuals.large_streams(self.node, forward)
            ours = {x for x in streams if self.outside.readers[x] == [self.node]}
            with contextlib.suppress(Refusal):
                expanded = expand.expand_loop(forward, self.target.platform)
                self.loop = residuals.with_recomputation(self.loop, expanded, ours)
        return self.loop

    def simplify_indexing(self) -> Any:
        loop = own_rows.with_batch_axes(self.loop, self.outside.makers, self.target.platform)
        loop = accumulators.with_sparse_updates(loop, self.outside.makers)
        self.loop = without_dead_code(loop, self.wanted)
        return self.loop

    def make_keys_in_steps(self) -> Any:
        if self.target.makes_keys_in_steps and self.setting.mesh is None:
            self.loop = step_keys.with_keys_made_in_each_step(self.loop, self.outside.makers)
        return self.loop

    def replace_checks(self) -> Any:
        self.loop = without_dead_code(checks.replace_error_callbacks(self.loop), self.wanted)
        if structure.can_fail(self.loop) and self.setting.mesh is not None:
            raise Refusal(Obstacle.ON_A_MESH, detail="has an equinox.error_if")
        return self.loop

    def replace_votes(self) -> Any:
        found = votes.find_votes(self.loop, self.outside.before, self.wanted)
        may_run_twice = self.setting.mesh is None and not structure.can_fail(self.loop)
        is_usable = self.may_replace_votes and (may_run_twice or not found.needs_lockstep)
        self.votes = found if is_usable else votes.Votes()
        reusing = structure.rewrite_while_loops(self.loop, votes.reuse_the_tests_sums)
        self.loop, self.lockstep = self.votes.replace_in(reusing), None
        self.loop = counts.with_own_counts(self.loop, self.outside.makers)
        if verdict := self.votes.needs_lockstep:
            self.lockstep = lockstep.with_least_steps(self.loop, verdict)
            self.loop, self.wanted = self.lockstep.loop, {*self.wanted, self.lockstep.counts}
            self.outside.add_before([self.lockstep.zeros])
        return self.loop

    def limit_time(self) -> Any:
        if (limit := self.target.time_limit) is not None:
            self.loop = time_limit.with_a_budget(
                self.loop, lambda equations: profit.time_of_work(equations, self.target) / limit
            )
            if structure.can_fail(self.loop) and self.setting.mesh is not None:
                raise Refusal(Obstacle.TIME_LIMIT)
        return self.loop

    def connect(self) -> Any:
        self.boundary = ports.connect(self.loop, self.wanted, self.outside)
        if self.lockstep:  # Both runs read the same operands.
            self.boundary = self.boundary._replace(may_overwrite=[])
        return self.boundary

    def find_axes(self) -> Any:
        labels.check_support(self.boundary.loop)
        self.axes = found = axes.find_axes(self.boundary.loop)
        long = {x for x in found.mixed if x.size >= _FEWEST_MEANT_AS_ROWS}
        suspects = {x for x in self.boundary.operands if long.intersection(found.of_values[x])}
        boundary = aliases.with_an_alias_for_each_use(self.boundary, suspects)
        if boundary and (apart := axes.find_axes(boundary.loop)).largest_row < found.largest_row:
            self.boundary, self.axes = boundary, apart
        return self.axes

    def choose_rows(self) -> Any:
        self.rows = choice.choose_rows(self.axes, self.votes.flags, self.target)
        check_rows(self.boundary.loop, self.rows)
        return self.rows

    def lay_out_constants(self) -> Any:
        """If that changes the loop, its rows are found again."""
        self.as_xla_has_it = self.boundary.loop, self.rows
        is_on_a_mesh = any(not x.aval.sharding.mesh.empty for x in self.boundary.operands)
        arguments = self.loop, self.rows, self.outside, self.target
        if is_on_a_mesh or self.setting.mesh or not (laid_out := constants.lay_out(*arguments)):
            return self.loop
        self.outside.add_before(laid_out[0])
        self.earlier, self.loop = laid_out[0], without_dead_code(laid_out[1], self.wanted)
        return self.run(_Draft.connect, _Draft.choose_rows).loop

    def shard_rows(self) -> Any:
        on_auto_axes = self.boundary.operands.items() if self.setting.has_auto_axes else ()
        guesses = {x: self.outside.guess_sharding(port) for x, port in on_auto_axes}
        self.rows = sharding.shard_rows(self.rows, guesses, self.boundary.results, self.setting)
        if self.setting.mesh is not None:
            self.as_xla_has_it = self.boundary.loop, self.rows
        return self.rows

    def limit_parts(self) -> Any:
        most_bytes = self.target.most_temporary_bytes
        if not self.votes.flags:  # A row must have one flag.
            self.rows = choice.with_few_parts(self.rows, self.boundary.results, most_bytes)
        if (size := self.rows.bytes_of_parts(self.boundary.results)) > most_bytes:
            raise Refusal(Obstacle.TOO_MANY_PARTS, detail=(size / 1e6, most_bytes / 1e6))
        return self.rows

    def lower(self) -> None:
        """Tries the best sizes of team in turn, until a program fits the target.

        The first estimate of a team is rough, so other sizes may be tried against it.
        """
        loop, target, equations = self.boundary.loop, self.target, _equations_in(self.node)
        most = target.most_instructions + target.instructions_per_equation * equations
        *others, last = choice.teams_to_try(loop, self.rows, most, target)
        self._refuse_if_hopeless(others[0] if others else last)
        for rows in (*others, last):
            try:
                self.lowered = self._lowered_for(rows, most)
                break
            except Refusal as refusal:
                if refusal.obstacle not in _TOO_LARGE or rows is last:
                    raise
        for rival in choice.rivals_of(rows, self.lowered.program.cluster_size > 1, target):
            with contextlib.suppress(Refusal):
                if (
                    other := self._lowered_for(rival, most)
                ).time < _CLEARLY_QUICKER * self.lowered.time:
                    self.lowered = other

    def _refuse_if_hopeless(self, rows: Rows) -> None:
        """Lowering a large loop takes seconds, which the first estimate can sometimes save."""
        target = self.target
        if target.most_underestimate and not self.setting.is_forced:
            time = target.xla_launch + estimates.time_of(self.boundary.loop, rows, target)
            gain = profit.least_gain(*self.as_xla_has_it, time, target)
            if gain * target.most_underestimate < target.least_gain:
                raise Refusal(Obstacle.NO_GAIN, detail=(gain, target.least_gain))

    def _lowered_for(self, rows: Rows, most_instructions: int) -> emit.Lowered:
        def transformed(program: Program, kernel_passes: Iterable[KernelPass]) -> Program:
            for kernel_pass in kernel_passes:
                self._log(kernel_pass.__name__, program := kernel_pass(program))
            return program

        target = self.target
        signature, program = lower(self.boundary, rows, self.outside, most_instructions, target)
        self._log("lower", program)
        verifier.check_stores(program := transformed(program, KERNEL_PASSES), signature.row_sizes)
        verifier.check(program := transformed(program, target.last_passes))
        kernel = target.build(program)
        return emit.Lowered(signature, program, kernel, target.time_after_lowering(program, kernel))

    def emit(self) -> Any:
        boundary, target, time = self.boundary, self.target, self.lowered.time
        in_all = time * (2 if self.lockstep else 1) + profit.time_to_prepare(self.earlier, target)
        gain = profit.least_gain(*self.as_xla_has_it, in_all, target)
        if gain < target.least_gain and not self.setting.is_forced:
            raise Refusal(Obstacle.NO_GAIN, detail=(gain, target.least_gain))
        if target.time_limit is not None and time > target.time_limit:
            raise Refusal(Obstacle.TIME_LIMIT)
        self._log("render", self.lowered.kernel.source)
        kernel = emit.node_for(boundary, self.outside, self.lowered, gain * target.caution, target)
        runs = [kernel]
        if self.lockstep:
            runs = [self.lockstep.zeros, *self.lockstep.run_twice(kernel)]
        blanks = {x: Value(x.aval, np.zeros(x.shape, x.aval.dtype)) for x in self.empties}
        sources = {**boundary.duplicates, **blanks}
        copies = [node_like(kernel, lax.copy_p, [y], [x]) for x, y in sources.items()]
        self.nodes = [*self.earlier, *boundary.hoisted, *runs, *copies]
        self.time = kernel.eqn.params["plan"].microseconds
        return self.nodes

    def run(self, first: Any, last: Any) -> "_Draft":
        for one_pass in PASSES[PASSES.index(first) : PASSES.index(last) + 1]:
            self._log(one_pass.__name__, one_pass(self))
        return self

    def _log(self, name: str, made: Any) -> None:
        if made is not None:
            self.printer.log(name, lambda: listings.text_of(made, self.printer))


PASSES = (
    _Draft.expand,
    _Draft.recompute_residuals,
    _Draft.simplify_indexing,
    _Draft.make_keys_in_steps,
    _Draft.replace_checks,
    _Draft.replace_votes,
    _Draft.limit_time,
    _Draft.connect,
    _Draft.find_axes,
    _Draft.choose_rows,
    _Draft.lay_out_constants,
    _Draft.shard_rows,
    _Draft.limit_parts,
    _Draft.lower,  # This one runs the kernel passes, and then the target's.
    _Draft.emit,
)
KERNEL_PASSES = dead_code.remove_dead_code, fma.fuse_products, branches.restore_branches


def replace_loops(graph: Graph[Node], context: Context) -> tuple[Graph[Node], Refusals]:
    """Puts a `loop_p` node in the place of each of the graph's own loops that gets a kernel."""
    setting, target, _ = context
    refusals: dict[Graph[Node] | Node, Refusal] = {}
    if setting.implementation == "xla":
        bodies = (x.bodies[0].graph for x in graph.nodes if x.has(Trait.LOOP) and x.bodies)
        return graph, dict.fromkeys(bodies, Refusal(Obstacle.XLA_WAS_ASKED_FOR))
    if setting.mesh is None and setting.in_a_loop:
        for region in list(regions.find_regions(graph, target.platform)):
            with contextlib.suppress(Refusal):
                graph = _replace(*regions.as_a_scan(region, graph, setting.replaced), context)
    for node in regions.hidden_loops(graph, target.platform):
        try:
            if setting.mesh is not None:
                raise Refusal(Obstacle.ON_A_MESH, detail="is inside a primitive")
            graph = _replace(*regions.as_a_scan([node], graph, setting.replaced), context)
        except Refusal as refusal:
            refusals[node] = refusal
    for node in graph.nodes:
        if node.eqn.primitive in (lax.scan_p, lax.while_p) and not node.bodies:
            refusals[node] = labels.objection_to_a_closed_loop(node)
    if not any(x.has(Trait.LOOP) for x in graph.nodes):
        return graph, refusals

    graph = overwrites.without_whole_overwrites(graph).without_dead_nodes()
    loops = [x for x in graph.nodes if x.has(Trait.LOOP) and x.bodies]
    # What a backward pass computes again, its forward pass need not write.
    for node in sorted(loops, key=lambda x: not _forward_passes_of(x, graph.makers)):
        try:
            graph = _replace(node, graph, context) if node in graph.nodes else graph
        except Refusal as refusal:
            refusals[node.bodies[0].graph] = refusal
    return graph, refusals


def _forward_passes_of(loop: Node, makers: structure.NodesByResult) -> list[Node]:
    earlier = dict.fromkeys(makers[x] for x in loop.inputs if x in makers)
    return [
        x
        for x in earlier
        if loop.bodies[0].sliced and x.bodies and residuals.large_streams(loop, x)
    ]


def _replace(loop: Node, graph: Graph[Node], context: Context) -> Graph[Node]:
    try:
        new = _nodes_for(loop, graph, context)
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(Obstacle.FAULT, detail=faults.report(error)) from error
    # The transposes and the epilogues that the kernel has taken over go too.
    made, nodes = {x for node in new for x in node.outputs}, list[Node]()
    for node in graph.nodes:
        nodes += new if node is loop else [node] * made.isdisjoint(node.outputs)
    return dataclasses.replace(graph, nodes=nodes).without_dead_nodes()


def _nodes_for(loop: Node, graph: Graph[Node], context: Context) -> list[Node]:
    """Plans the loop whole, and in two halves if it can be split. Returns the quicker way."""
    draft = _Draft(loop, graph, context).run(_Draft.expand, _Draft.choose_rows)
    if not draft.votes.hold_for(draft.boundary.loop, draft.rows, draft.wanted):
        draft = _Draft(loop, graph, context)
        draft.may_replace_votes = False
        draft.run(_Draft.expand, _Draft.choose_rows)

    most_bytes = context.target.most_temporary_bytes
    halves = fission.split(draft.loop, draft.axes, draft.rows, draft.wanted, most_bytes)
    if not halves.loops:
        return _finish(draft).nodes

    def finish_a_half(loop: structure.Loop) -> _Draft:
        half = copy.copy(draft)
        half.loop, half.wanted = loop, {*draft.wanted, *halves.passed}
        return _finish(half.run(_Draft.connect, _Draft.choose_rows))

    ways = []
    with contextlib.suppress(Refusal):
        ways.append([_finish(copy.copy(draft))])
    with contextlib.suppress(Refusal) if ways else contextlib.nullcontext():
        ways.append(list(map(finish_a_half, halves.loops)))
    quickest = min(ways, key=lambda way: sum(x.time for x in way))
    # Both halves may hoist the same node.
    return list(dict.fromkeys(node for x in quickest for node in x.nodes))


def _finish(draft: _Draft) -> _Draft:
    try:
        return draft.run(_Draft.lay_out_constants, _Draft.emit)
    except Refusal as refusal:
        mixing = _mixing_of_a_batch(draft.axes, draft.rows)
        if refusal.obstacle not in (*_TOO_LARGE, Obstacle.NO_GAIN) or mixing is None:
            raise
        if libraries.is_a_vote_of_equinox(mixing[0]):
            raise Refusal(Obstacle.UNKNOWN_VOTE, mixing[0]) from None
        raise dataclasses.replace(refusal, mixing=mixing) from None


def _mixing_of_a_batch(found: axes.LoopAxes, rows: Rows) -> tuple[Node, int] | None:
    """A loop may have few rows only because one equation mixes the first axis of its state.

    Where a product does, that axis is more likely meant as a vector.
    """
    loop = found.loop
    state = [*(x.current for x in loop.carries), *(x.item for x in (*loop.reads, *loop.writes))]
    largest = max(state, key=lambda x: x.aval.size, default=None)
    axis = next(filter(None, found.of_values[largest]), None) if largest else None
    if (
        axis is None
        or axis not in found.mixed
        or axis.size < _FEWEST_MEANT_AS_ROWS
        or rows.count >= _FEWEST_MEANT_AS_ROWS
    ):
        return None
    mixer = found.mixed[axis]
    return None if mixer.has(Trait.PRODUCT | Trait.LOOP) else (mixer, axis.size)


def _equations_in(node: Node) -> int:
    return 1 + sum(_equations_in(x) for body in node.bodies for x in body.graph.nodes)
