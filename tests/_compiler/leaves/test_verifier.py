"""The verifier finds each kind of mistake in a plan, and users then get XLA's program."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close, cuda_text, kernels_in
from jax import lax
from jax.sharding import PartitionSpec as P
from meshes import make_mesh, put

import jax_cwise as cwise
from jax_cwise._compiler.leaves import shard, verifier
from jax_cwise._compiler.leaves.codegen.call import Place
from jax_cwise._compiler.leaves.stages import XlaStage
from jax_cwise._compiler.leaves.stages import kernels_in as kernel_stages_in

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("standard_promotion")]


def step(tree):
    jax.debug.callback(lambda: None, ordered=True)
    norm = jnp.sqrt(sum(jnp.sum(x * x) for x in tree))
    jax.debug.callback(lambda: None, ordered=True)
    return [x / norm for x in tree]


def tree():
    return [jnp.ones(8 + i) for i in range(6)]


@dataclasses.dataclass
class Parts:
    """What the verifier is given."""

    imported: object
    graph: object
    placement: object
    memory: object

    @property
    def stages(self):
        return self.memory.stages

    @property
    def kernels(self):
        return kernel_stages_in(self.stages)

    @property
    def divisions(self):
        return self.kernels[-1].work

    def change_division(self, number, **changes):
        self.divisions[number] = dataclasses.replace(self.divisions[number], **changes)


def with_a_mistake(monkeypatch, mistake):
    check = verifier.check

    def check_after_the_mistake(*args):
        mistake(Parts(*args))
        check(*args)

    monkeypatch.setattr(verifier, "check", check_after_the_mistake)


def read_a_neighbour(plan):
    plan.change_division(0, reads=plan.divisions[1].reads)


def change_a_dtype(plan):
    plan.change_division(0, program=plan.divisions[0].program._replace(arrays=(np.dtype("i4"),)))


def divide_first(plan):
    plan.stages.insert(0, plan.stages.pop(plan.stages.index(plan.kernels[-1])))


def drop_a_region(plan):
    plan.divisions.pop()


def repeat_an_effect(plan):
    plan.stages.append(XlaStage([next(x for x in plan.graph.nodes if x.eqn.effects)], ""))


def divide_in_xla_too(plan):
    plan.stages.append(XlaStage(plan.divisions[0].nodes, ""))


def read_what_was_overwritten(plan):
    plan.stages.append(plan.kernels[0])


def return_a_partial_total(plan):
    plan.graph.outputs.append(plan.kernels[0].work[0].totals[0])


def overlap_two_places(plan):
    second = plan.graph.packs.packed[1]
    plan.graph.packs.packed[1] = second._replace(place=Place(second.place.pack, 4))


def write_to_a_neighbour(plan):
    first, second, *_ = plan.divisions
    plan.change_division(0, written_at=second.written_at)
    plan.change_division(1, written_at=first.written_at)


def write_elsewhere(plan):
    plan.change_division(0, written_at={})


MISTAKES = {
    read_a_neighbour: "fits its extent",
    change_a_dtype: "has the dtypes of its region",
    divide_first: "scalars are made before it runs",
    drop_a_region: "each result is made",
    repeat_an_effect: "effects run once, in order",
    read_what_was_overwritten: "no later reader",
    return_a_partial_total: "nothing else reads them",
}
WHEN_PACKED = {
    overlap_two_places: "lie apart",
    write_to_a_neighbour: "only by the thread that reads it",
    read_what_was_overwritten: "read while it is in place",
    write_elsewhere: "ends in its place",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_found(monkeypatch, mistake):
    with_a_mistake(monkeypatch, mistake)
    with pytest.raises(UserWarning, match=MISTAKES[mistake]):
        cwise.jit(step, donate_argnums=0).explain(tree())


def test_work_that_rounds_in_two_places_is_found(monkeypatch):
    with_a_mistake(monkeypatch, divide_in_xla_too)
    with pytest.raises(UserWarning, match="nothing that rounds"):
        cwise.jit(step).explain(tree())


@pytest.mark.parametrize("mistake", WHEN_PACKED)
def test_a_mistake_in_a_pack_is_found(monkeypatch, mistake):
    packed = jax.eval_shape(cwise.pack, tree())
    with_a_mistake(monkeypatch, mistake)
    with pytest.raises(UserWarning, match=WHEN_PACKED[mistake]):
        cwise.jit(lambda x: cwise.pack(step(x.unpack())), donate_argnums=0).explain(packed)


def test_uneven_shards_are_found(monkeypatch):
    def f(tree):
        split = jax.NamedSharding(mesh, P("a"))
        return [2 * lax.with_sharding_constraint(jnp.flip(x), split) for x in tree]

    mesh = make_mesh("auto")
    monkeypatch.setattr(shard.Placement, "why_no_kernel", lambda *_: None)
    with pytest.raises(UserWarning, match="shards are equal"):
        cwise.jit(f, implementation="cuda").explain(put(mesh, tree(), [P()] * 6))


@pytest.mark.filterwarnings("ignore:jax_cwise found a bug")
def test_only_the_work_with_a_mistake_goes_to_xla(kernel_calls, monkeypatch):
    def f(tree):
        tree = lax.fori_loop(0, 2, lambda _, tree: [x * x + 1 for x in tree], tree)
        return [3 * x for x in tree]

    def in_the_loop(plan):
        if not any(node.name == "scan" for node in plan.graph.nodes):
            drop_a_region(plan)

    with_a_mistake(monkeypatch, in_the_loop)
    leaves = [jnp.ones(8 + i) for i in range(14)]
    with pytest.warns(UserWarning, match="found a bug in its own plan.*each result is made"):
        assert_trees_close(cwise.jit(f)(leaves), f(leaves))
    assert kernel_calls == ["fuse"]
    assert "a bug in jax_cwise" in cwise.jit(f).explain(leaves).partition("scan:")[2]
    with pytest.raises(RuntimeError, match="a bug of its own"):
        cwise.jit(f, implementation="cuda")(leaves)


@pytest.mark.filterwarnings("ignore:jax_cwise found a bug")
def test_packing_falls_back_too(kernel_calls, monkeypatch):
    with_a_mistake(monkeypatch, drop_a_region)
    double = cwise.jit(lambda x: cwise.pack([2 * y for y in x.unpack()]), donate_argnums=0)
    assert_trees_close(double(cwise.pack(tree())).unpack(), [2 * x for x in tree()])
    assert not kernel_calls and not kernels_in(cuda_text(cwise.pack, tree()))
