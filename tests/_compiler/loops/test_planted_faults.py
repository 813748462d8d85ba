"""A pass that goes wrong is caught by a verifier, and its loop is left to XLA."""

import dataclasses
from itertools import chain

import jax
import pytest
from helpers import cuda_text
from jax import lax
from loop_helpers import teams_of

import jax_cwise as cwise
from jax_cwise._compiler.cuda import shared_memory
from jax_cwise._compiler.loops.lowering import arrays, rules
from jax_cwise._compiler.loops.rows import axes, choice
from jax_cwise._compiler.loops.rows.partial_sums import PartialSums

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("kernels_for_short_loops")]


def change_the_rows(monkeypatch, change):
    choose_rows = choice.choose_rows
    monkeypatch.setattr(choice, "choose_rows", lambda *args: change(choose_rows(*args)))


def overlook_mixing(monkeypatch):
    monkeypatch.setattr(axes, "_mixed_and_summed", lambda *_: ({}, {}))


def drop_a_values_rows(monkeypatch):
    def change(rows):
        value = next(x for x in rows.axes if any(rows.axes[x]))
        return dataclasses.replace(rows, axes={**rows.axes, value: [None] * len(value.shape)})

    change_the_rows(monkeypatch, change)


def forget_sums(monkeypatch):
    monkeypatch.setattr(PartialSums, "of", lambda *args: PartialSums(*args, {}, {}))


def fold_the_grid(monkeypatch):
    change_the_rows(
        monkeypatch, lambda rows: dataclasses.replace(rows, dimensions=[[*chain(*rows.dimensions)]])
    )


def misplace_items(monkeypatch):
    monkeypatch.setattr(arrays, "strides_through", lambda view, _: (999,) * len(view))


def drop_elements(monkeypatch):
    monkeypatch.setitem(rules.RULES, "rev", lambda thread, _, x: thread.in_registers(x)[..., :1])


def omit_barriers(monkeypatch):
    monkeypatch.setattr(shared_memory, "insert_barriers", lambda program: program)


@pytest.mark.parametrize(
    ("plant", "team_size", "finding"),
    [
        (overlook_mixing, 1, "no equation mixes rows"),
        (drop_a_values_rows, 1, "matching axes have the same rows"),
        (forget_sums, 1, "no sum over rows is forgotten"),
        (fold_the_grid, 1, "row axes lie along different dimensions"),
        (misplace_items, 1, "every access is in bounds"),
        (drop_elements, 1, "a row's share of a value has its shape"),
        (omit_barriers, 8, "a barrier stands between"),
    ],
)
def test_a_bad_plan_is_left_to_xla(monkeypatch, plant, team_size, finding):
    def f(x):
        return lax.scan(lambda x, _: (x[..., ::-1], x.sum()), x, length=100)

    x = jax.ShapeDtypeStruct((64, 40, 16), "f4")
    plant(monkeypatch)
    with teams_of(team_size), pytest.warns(UserWarning, match=finding):
        assert "there is a bug in jax_cwise" in cwise.jit(f).explain(x)
        with pytest.raises(RuntimeError, match="a bug of its own"):
            cuda_text(cwise.fuse(f, implementation="cuda"), x)
