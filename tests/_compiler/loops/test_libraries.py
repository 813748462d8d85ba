"""Solvers, samplers and environments as their users call them, against outside answers too."""

import linecache

import diffrax
import equinox.internal
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import pytest
import scipy
from jax import lax, random
from loop_helpers import ROWS, assert_agree, check, loops_in, normal

import jax_cwise as cwise
from jax_cwise._compiler.loops.nest import libraries
from jax_cwise._compiler.loops.stopping import proofs

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.usefixtures("kernels_for_short_loops", "rank_promotion"),
]


@pytest.fixture
def rank_promotion():
    with jax.numpy_rank_promotion("allow"):
        yield


def in_one_kernel(f, *args, rows=ROWS):
    report = cwise.jit(f).explain(*args)
    assert "not one kernel" not in report and loops_in(report)[-1][0] == rows, report
    return cwise.jit(f)(*args)


def lorenz(t, p, rho):
    return jnp.array([10 * (p[1] - p[0]), p[0] * (rho - p[2]) - p[1], p[0] * p[1] - 8 / 3 * p[2]])


def lorenz_sweep(tolerance=1e-6, **options):
    def solve(rho):
        controller = diffrax.PIDController(tolerance, tolerance)
        term, start = diffrax.ODETerm(lorenz), jnp.array([1.0, 0, 0])
        found = diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0, 1, 1e-3, start, rho, stepsize_controller=controller, **options
        )
        return found.ys, found.stats["num_steps"]

    return jax.vmap(solve)


RHOS, TIMES = np.linspace(0, 21, ROWS), np.linspace(0, 1, 20)


@pytest.mark.x64
def test_an_adaptive_solver_takes_jax_jits_steps_to_scipys_answer():
    f = lorenz_sweep(1e-9, saveat=diffrax.SaveAt(ts=TIMES))
    paths, steps = in_one_kernel(f, RHOS)
    assert_agree((paths, steps), jax.jit(f)(RHOS), 1e-10)
    exact = scipy.integrate.solve_ivp(
        lorenz, (0, 1), [1, 0, 0], "DOP853", TIMES, args=(RHOS[-1],), rtol=1e-11, atol=1e-11
    )
    np.testing.assert_allclose(paths[-1], exact.y.T, atol=1e-5)


def test_a_librarys_vote_is_known_whatever_its_source_says(monkeypatch):
    monkeypatch.setattr(linecache, "getline", lambda *_: "# A comment.")
    assert "not one kernel" not in cwise.jit(lorenz_sweep()).explain(RHOS.astype("f4"))


@pytest.mark.parametrize("shape", ["_chooses_the_first_stage", "_ends_a_masked_loop"])
def test_a_vote_of_another_shape_is_named_as_the_cause(monkeypatch, shape):
    monkeypatch.setattr(libraries, shape, lambda *_: False)
    monkeypatch.setattr(proofs, "prove", lambda *_: None)
    report = cwise.jit(lorenz_sweep()).explain(np.zeros(4096, "f4"))
    assert "not one kernel, as Equinox or Diffrax asks whether any row has work" in report


def test_a_users_own_unvmap_any_is_a_real_vote():
    def step(_, x):
        return x + jnp.where(equinox.internal.unvmap_any((x > 2) | (x < -2)), 0, 1)

    f, x = jax.vmap(lambda x: lax.fori_loop(0, 3, step, x)), normal(ROWS) / 2
    check(f, x, rows=[(1,)])


@pytest.mark.for_any_jax
def test_a_solve_that_is_differentiated_runs_to_its_end():
    def solve(matrix, start):
        term, controller = (
            diffrax.ODETerm(lambda t, y, _: matrix @ y),
            diffrax.PIDController(1e-6, 1e-7),
        )
        options = dict(stepsize_controller=controller, max_steps=256)
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 3, 0.01, start, **options).ys[0]

    def exact(matrix, start):
        return jax.scipy.linalg.expm(3 * matrix) @ start

    def loss_by(solve):
        return jax.value_and_grad(lambda *args: (jax.vmap(solve, (None, 0))(*args) ** 2).mean())

    ours, truth = cwise.jit(loss_by(solve)), jax.jit(loss_by(exact))
    rng = np.random.default_rng(0)
    for _ in range(30):
        args = rng.standard_normal((10, 10), "f4") / 3, rng.standard_normal((8, 10), "f4")
        assert_agree(ours(*args), truth(*args), 1e-4)
    assert "not one kernel" not in ours.explain(*args)


def test_a_solve_that_runs_out_of_steps_raises_diffraxs_error():
    with pytest.raises(Exception, match="maximum number of solver steps"):
        jax.block_until_ready(in_one_kernel(lorenz_sweep(max_steps=30), RHOS.astype("f4")))


@pytest.mark.x64
def test_a_stiff_solver_on_robertsons_problem():
    def change(t, y, rate):
        slow, fast, middle = rate * y[0], 3e7 * y[1] ** 2, 1e4 * y[1] * y[2]
        return jnp.stack([middle - slow, slow - fast - middle, fast])

    def solve(rate):
        controller, start = diffrax.PIDController(1e-7, 1e-10), jnp.array([1.0, 0, 0])
        term, solver = diffrax.ODETerm(change), diffrax.Kvaerno5()
        found = diffrax.diffeqsolve(
            term, solver, 0, 40, 1e-5, start, rate, stepsize_controller=controller
        )
        return found.ys[0], found.stats["num_steps"]

    rates = np.linspace(0.04, 0.05, ROWS)
    ends, steps = in_one_kernel(jax.vmap(solve), rates)
    # From Hairer and Wanner, Solving Ordinary Differential Equations II.
    np.testing.assert_allclose(ends[0], [0.7158271, 9.185535e-6, 0.2841637], rtol=1e-5)
    np.testing.assert_allclose(steps, jax.jit(jax.vmap(solve))(rates)[1], atol=2)


def test_an_sde_with_a_brownian_tree():
    def solve(key):
        noise = diffrax.VirtualBrownianTree(0, 1, 1e-2, (), key)
        terms = diffrax.MultiTerm(
            diffrax.ODETerm(lambda t, y, _: 0.1 * y),
            diffrax.ControlTerm(lambda t, y, _: 0.3 * y, noise),
        )
        end = diffrax.diffeqsolve(terms, diffrax.Heun(), 0, 1, 0.02, 1.0).ys[0]
        return end, jnp.exp(0.1 + 0.3 * noise.evaluate(0, 1))

    keys = random.split(random.key(0), ROWS)
    ends, exact = in_one_kernel(jax.vmap(solve), keys)
    assert_agree(ends, jax.jit(jax.vmap(solve))(keys)[0])
    np.testing.assert_allclose(ends, exact, rtol=2e-3)


@pytest.mark.x64
@pytest.mark.for_any_jax
def test_gradients_of_a_neural_ode_by_the_default_adjoint():
    def solve(layers, start):
        term = diffrax.ODETerm(lambda t, y, _: jnp.tanh(y @ layers[0]) @ layers[1])
        options = dict(saveat=diffrax.SaveAt(ts=TIMES[::4]), max_steps=64)
        controller = diffrax.PIDController(1e-4, 1e-6)
        return diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0, 1, 0.01, start, stepsize_controller=controller, **options
        ).ys

    f = jax.value_and_grad(lambda *args: (jax.vmap(solve, (None, 0))(*args) ** 2).mean())
    args = [normal(2, 12, dtype="f8"), normal(12, 2, dtype="f8") / 3], normal(5, 2, dtype="f8")
    assert_agree(in_one_kernel(f, *args, rows=5), jax.jit(f)(*args), 1e-9)


@pytest.mark.x64
def test_levenberg_marquardt_finds_scipys_fits():
    x, guess = np.linspace(0, 4, 30), np.array([1.0, 1, 0])

    def residuals(p, curve):
        return p[0] * jnp.exp(-p[1] * x) + p[2] - curve

    def fit(curve):
        found = optimistix.least_squares(
            residuals, optimistix.LevenbergMarquardt(1e-6, 1e-6), guess, curve
        )
        return found.value, found.stats["num_steps"]

    curves = 2 * np.exp(-0.7 * x) + 0.5 + 0.05 * normal(ROWS, 30, dtype="f8")
    fits, steps = in_one_kernel(jax.vmap(fit), curves)
    assert_agree((fits, steps), jax.jit(jax.vmap(fit))(curves), 1e-8)
    expected = scipy.optimize.least_squares(residuals, guess, args=(curves[3],)).x
    np.testing.assert_allclose(fits[3], expected, rtol=1e-5)


FEATURES, OUTCOMES = normal(40, 10), normal(40)
PRECISION = FEATURES.T @ FEATURES + np.eye(10, dtype="f4")


def assert_is_the_posterior_of_the_regression(draws):
    """Whitened, they are standard normal."""
    mean = np.linalg.solve(PRECISION, FEATURES.T @ OUTCOMES)
    white = (np.reshape(draws, (-1, 10)) - mean) @ np.linalg.cholesky(PRECISION)
    np.testing.assert_allclose(white.mean(0), 0, atol=0.2)
    np.testing.assert_allclose(np.cov(white.T), np.eye(10), atol=0.3)


def test_blackjaxs_nuts():
    blackjax = pytest.importorskip("blackjax")

    def log_density(w):
        return -(((FEATURES @ w - OUTCOMES) ** 2).sum() + w @ w) / 2

    def chain(key):
        def draw(state, key):
            state, info = sampler.step(key, state)
            return state, (state.position, info.num_integration_steps)

        sampler = blackjax.nuts(log_density, 0.06, jnp.ones(10))
        return lax.scan(draw, sampler.init(jnp.zeros(10)), random.split(key, 30))[1]

    keys = random.split(random.key(0), ROWS)
    draws, steps = in_one_kernel(jax.vmap(chain), keys)
    assert_is_the_posterior_of_the_regression(draws[:, 5:])
    first_draws = jax.tree.map(lambda x: x[:, :2], [(draws, steps), jax.jit(jax.vmap(chain))(keys)])
    assert_agree(*first_draws, 1e-4)


@pytest.mark.for_any_jax
def test_numpyros_nuts():
    numpyro = pytest.importorskip("numpyro")
    normal_of = numpyro.distributions.Normal

    def model():
        w = numpyro.sample("w", normal_of().expand([10]))
        numpyro.sample("outcomes", normal_of(FEATURES @ w), obs=OUTCOMES)

    def chain(key):
        options = dict(num_warmup=30, num_samples=25, progress_bar=False)
        sampler = numpyro.infer.MCMC(numpyro.infer.NUTS(model), **options)
        sampler.run(key)
        return sampler.get_samples()["w"]

    draws = in_one_kernel(jax.vmap(chain), random.split(random.key(0), ROWS))
    assert_is_the_posterior_of_the_regression(draws)


@pytest.mark.parametrize("name", ["CartPole-v1", "Acrobot-v1"])
@pytest.mark.sweep(every=2)
def test_a_policy_in_one_of_gymnaxs_environments(name):
    environment, settings = pytest.importorskip("gymnax").make(name)

    def episode(first, last, key):
        def act(world, key):
            action = (jnp.tanh(world[0] @ first) @ last).argmax()
            seen, state, reward, *_ = environment.step(key, world[1], action, settings)
            return (seen, state), (seen, reward, state.time)

        return lax.scan(act, environment.reset(key, settings), random.split(key, 25))[1]

    (inputs,), actions = environment.observation_space(settings).shape, environment.num_actions
    policies = normal(ROWS, inputs, 32), normal(ROWS, 32, actions)
    check(jax.vmap(episode), *policies, random.split(random.key(0), ROWS), tolerance=1e-3)
