"""Likelihoods as users write them: with only one derivative, with NumPy in them, and from a poor start."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from jax.experimental.ode import odeint
from jax.scipy.stats import gamma, norm

import likelihax as lhx
from tests.cases import G4, close, flat, normal, poisson, quietly, same, status

DECAY = np.array([1.0, 2, 3, 4]), np.array([6, 3.8, 2.1, 1.4])
CENSORED = np.array([0.5, 1, 1.5, 2, 3, 3]), np.arange(6) < 4


def censored_gamma(p, data):
    time, event = data
    return jnp.where(event, *(part(time, p["shape"], scale=p["scale"]) for part in (gamma.logpdf, gamma.logsf)))


def by_odeint(k, t):
    return odeint(lambda y, _, k: -k * y, 10.0, jnp.append(0, t), k)[1:]


@jax.custom_vjp
def by_custom_vjp(k, t):
    return 10 * jnp.exp(-k * t)


by_custom_vjp.defvjp(
    lambda k, t: (10 * jnp.exp(-k * t), (k, t)), lambda at, g: (-g @ (10 * at[1] * jnp.exp(-at[0] * at[1])), None)
)


def by_while_loop(k, t):
    def add_term(state):
        n, term, total = state
        return n + 1, term * k * t / n, total + term

    series = jax.lax.while_loop(lambda s: jnp.max(jnp.abs(s[1])) > 1e-18, add_term, (1, jnp.ones_like(t), 0 * t))
    return 10 / series[2]


def decay(curve):
    return lambda k, data: norm.logpdf(data[1], curve(k, data[0]))


def twice(data):
    return jax.tree.map(lambda leaf: np.stack([leaf, leaf]), data)


def test_a_censored_gamma_alone_and_in_a_batch():
    start, options = {"shape": 1, "scale": 1}, {"constraints": lhx.positive()}
    result = lhx.fit(censored_gamma, start, CENSORED, **options)
    assert status(result) == "CONVERGED"
    close([*flat(result.params), result.loglik], [1.320995, 1.799834, -7.697264])
    close(flat(result.stderr), [1.14336, 1.18745], 1e-5)
    same(lhx.fit_batch(censored_gamma, start, twice(CENSORED), **options)[1], result, rtol=1e-6)
    same(lhx.fit(censored_gamma, start, CENSORED), result, rtol=1e-6)


@pytest.mark.parametrize("curve", [by_odeint, by_custom_vjp, by_while_loop])
def test_one_mode_of_differentiation_is_enough(curve):
    alone, batch = lhx.fit(decay(curve), 1.0, DECAY), lhx.fit_batch(decay(curve), 1.0, twice(DECAY))
    for result in (alone, batch[1], lhx.fit(decay(curve), 1.0, DECAY, method="lbfgs")):
        assert status(result) == "CONVERGED"
        close([result.params, result.stderr], [0.500793, 0.078008])


@pytest.mark.parametrize("curve", [by_odeint, by_while_loop])
def test_what_follows_a_fit_needs_only_that_mode_too(curve):
    def follow(loglik):
        result = lhx.fit(loglik, 1.0, DECAY)
        interval = lhx.profile(loglik, result, DECAY, "params")
        return interval.low, interval.high, lhx.sandwich(loglik, result, DECAY).stderr

    close(follow(decay(curve)), follow(decay(lambda k, t: 10 * jnp.exp(-k * t))))


def test_differences_of_the_gradient_find_faults_and_ignore_units():
    with pytest.warns(lhx.FitWarning, match="SINGULAR"):
        lhx.fit(decay(lambda k, t: by_custom_vjp(k[0] + k[1], t)), np.array([0.4, 0.3]), DECAY)
    with pytest.warns(lhx.FitWarning, match="UNBOUNDED"):
        lhx.fit(decay(by_custom_vjp), 1.0, (DECAY[0], -DECAY[1]))
    for unit in (1e-6, 1e6):
        result = lhx.fit(decay(by_custom_vjp), 1 / unit, (DECAY[0] * unit, DECAY[1]))
        close([result.params * unit, result.stderr * unit], [0.500793, 0.078008])


def test_a_derivative_of_such_a_fit_is_refused():
    with pytest.raises(ValueError, match="only once"):
        jax.grad(lambda y: lhx.fit(censored_gamma, {"shape": 1, "scale": 1}, (y, CENSORED[1])).loglik)(CENSORED[0])


@pytest.mark.parametrize(
    ("loglik", "advice"),
    [
        (lambda p, x: -np.square(x - p), "jax.numpy"),
        (lambda p, x: scipy.stats.norm.logpdf(x, p), "jax.scipy"),
        (lambda p, x: -((x - p) ** 2) if p > 0 else -x, "jnp.where"),
        (lambda p, x: -((x - p) ** 2) - math.log(p), "jax.numpy"),
        (lambda p, x: -((x[x > 0] - p) ** 2), "jnp.where"),
    ],
)
def test_the_first_line_of_a_tracing_error_says_what_to_change(loglik, advice):
    for fit, data in ((lhx.fit, G4[0]), (lhx.fit_batch, twice(G4[0]))):
        with pytest.raises((TypeError, IndexError)) as caught:
            fit(loglik, 1.0, data)
        assert advice in str(caught.value).splitlines()[0]


def test_a_start_that_is_not_finite_says_how():
    with pytest.warns(lhx.FitWarning, match="NONFINITE.*is finite, but its gradient is NaN or infinite for b\\."):
        lhx.fit(lambda p, x: -((x - p["a"]) ** 2) - jnp.sqrt(p["b"] ** 2), {"a": 0, "b": 0}, G4[0])
    with pytest.warns(lhx.FitWarning, match="NONFINITE.*term of row 2 is -inf"):
        lhx.fit(lambda p, x: jnp.log(x) - (x - p) ** 2, 0, [1.0, 2, 0, 3])
    with pytest.warns(lhx.FitWarning, match="In fit 1: The term of row 0 is -inf"):
        lhx.fit_batch(lambda p, x: jnp.log(x) - (x - p) ** 2, 0, [[1.0, 2], [0, 3]])


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_reference_group_without_events_is_found_without_a_hessian(by_hand):
    groups = np.arange(3200) // 10
    X, y = np.eye(320)[groups, 1:], 1.0 + np.random.default_rng(0).poisson(3, 3200)
    model, start = (poisson, {"intercept": 0, "slope": np.zeros(319)}) if by_hand else (lhx.GLM("poisson"), None)
    assert status(lhx.fit(model, start, (X, y))) == "UNCERTIFIED"
    with pytest.warns(lhx.FitWarning, match="UNBOUNDED"):
        lhx.fit(model, start, (X, y * (groups > 0)))


def test_every_member_of_a_batch_has_the_status_that_it_has_alone(pin):
    x, counts = np.repeat([0.0, 1], 6), np.random.default_rng(0).poisson(30, (4000, 12))
    model = lhx.GLM("negative_binomial")
    batch = lhx.fit_batch(model, None, (x, counts), over="data[1]")
    pin("as one program")
    assert batch.status.tolist() == [int(lhx.fit(model, None, (x, y)).status) for y in counts]


class Network(eqx.Module):
    mean: jax.Array
    dropout: eqx.nn.Dropout
    width: int


def test_plain_numbers_in_a_module_are_named():
    network = Network(jnp.zeros(()), eqx.nn.Dropout(0.1), 3)
    with quietly(), pytest.warns(UserWarning, match=r"plain numbers.*dropout\.p, width.*lhx\.fixed"):
        lhx.fit(lambda p, x: -((x - p.mean) ** 2), network, G4[0])
    held = {"dropout": lhx.fixed(), "width": lhx.fixed()}
    close(lhx.fit(lambda p, x: -((x - p.mean) ** 2), network, G4[0], constraints=held).params.mean, 3)


@pytest.mark.parametrize("dtype", [">f8", np.longdouble])
def test_other_kinds_of_float64(dtype):
    x = (G4[0] + 1e8).astype(dtype)
    by_hand = lhx.fit(normal, {"mean": 1e8, "var": 1}, x, constraints={"var": lhx.positive()})
    for variance in (lhx.fit(lhx.Gaussian(), None, x).params.var, by_hand.params["var"]):
        assert variance.dtype == np.float64
        close(variance, 5)


def logistic_density(p, x):
    return jax.scipy.stats.logistic.logpdf(x, p["loc"], p["scale"])


@pytest.mark.parametrize("constraints", [{"scale": lhx.positive()}, None], ids=["positive", "free"])
def test_far_starts(constraints):
    rng = np.random.default_rng(0)
    location, scale = (
        rng.choice([-1, 1], (500, 1)) * 10 ** rng.uniform(0, 10, (500, 1)),
        10 ** rng.uniform(0, 6, (500, 1)),
    )
    standard = rng.logistic(size=(500, 50))
    start, x = {"loc": 0, "scale": 1}, location + scale * standard
    with quietly():
        far = lhx.fit_batch(logistic_density, start, x, constraints=constraints)
    best = [scipy.stats.logistic.logpdf(row, *scipy.stats.logistic.fit(row)).sum() for row in standard]
    reached = np.abs(far.loglik - np.array(best) + 50 * np.log(scale[:, 0])) < 1e-3
    assert np.mean(far.converged) > 0.98 and reached[far.converged].all()
    assert not (far.status == lhx.Status.UNBOUNDED).any()


def test_a_gompertz_hazard_from_a_start_that_overflows():
    def gompertz(p, t):
        return jnp.log(p["rate"]) + p["shape"] * t - p["rate"] / p["shape"] * jnp.expm1(p["shape"] * t)

    for constraints in (lhx.positive(), {"rate": lhx.positive()}, None):
        result = lhx.fit(gompertz, {"rate": 1, "shape": 0.5}, [100, 200, 300, 500, 800], constraints=constraints)
        close(flat(result.params), [0.001320, 0.002133])
