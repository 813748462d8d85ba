"""Irregular random programs: the plans of thousands, and the values of a few."""

import pytest
from random_programs import Program

from jax_cwise._compiler.leaves import work
from jax_cwise._compiler.leaves.partition import scalars
from jax_cwise._compiler.leaves.simplify import build

PROGRAMS_IN_A_TEST = 100


@pytest.mark.kernels
@pytest.mark.parametrize("first", range(0, 2000, PROGRAMS_IN_A_TEST))
def test_plans_pass_the_verifier(seed, first):
    reports = [Program((seed, first + i)).verify() for i in range(PROGRAMS_IN_A_TEST)]
    assert sum("kernel 1" in report for report in reports) > PROGRAMS_IN_A_TEST / 2


@pytest.mark.parametrize("number", range(30))
@pytest.mark.sweep(every=2)
def test_values_are_jax_jits(kernel_calls, seed, number):
    Program((seed, number)).check_values()


def forget_the_extent_of_repeated_work(monkeypatch):
    operands_of = build._operands_of

    def without_extent(node):
        axes, (_, *layout), *rest = operands_of(node)
        return axes, *layout, *rest

    monkeypatch.setattr(build, "_operands_of", without_extent)


def write_a_scalar_for_a_packed_array(monkeypatch):
    monkeypatch.setattr(work.Member, "is_uniform", False)


def fold_any_partial_totals(monkeypatch):
    monkeypatch.setattr(scalars, "_continues", lambda *_: True)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "plant, finding",
    [
        (forget_the_extent_of_repeated_work, "stands for a variable of type"),
        (write_a_scalar_for_a_packed_array, "each element of a packed result is written"),
        (fold_any_partial_totals, "combined by the reduction that made them"),
    ],
)
def test_they_find_the_bugs_that_were_released(monkeypatch, plant, finding):
    plant(monkeypatch)
    with pytest.raises(UserWarning, match=finding):
        for number in range(2000):
            Program((0, number)).verify()
