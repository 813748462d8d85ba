"""Random loops: the plans of hundreds, and the values of some."""

import pytest
from loop_helpers import loops_in
from random_float_loops import RandomFloatLoop
from random_loops import RandomLoop

LOOPS_IN_A_TEST = 100


@pytest.mark.kernels
@pytest.mark.parametrize("first", range(0, 300, LOOPS_IN_A_TEST))
def test_plans_pass_the_verifier(seed, first):
    reports = [RandomLoop((seed, first + i)).verify() for i in range(LOOPS_IN_A_TEST)]
    assert sum(bool(loops_in(report)) for report in reports) > LOOPS_IN_A_TEST / 3
    assert any("mixes the" in report for report in reports)
    assert any("sums over rows, which" in report for report in reports)


@pytest.mark.cuda
@pytest.mark.parametrize("number", range(40))
@pytest.mark.sweep(every=2)
def test_values_are_jax_jits(seed, number):
    RandomLoop((seed, number)).check_values()


@pytest.mark.cuda
@pytest.mark.parametrize("number", range(48))
@pytest.mark.sweep(every=2)
def test_floats_where_rounding_decides(seed, number):
    loop = RandomFloatLoop((seed, number))
    assert loop.check_values() or loop.kind == loop.cancelling
