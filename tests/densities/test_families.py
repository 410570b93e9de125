"""Each distribution is written once, and a new one is a single function."""

import itertools
import math
from decimal import Decimal, localcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import likelihax as lhx
from likelihax.densities.elementwise import Elementwise
from likelihax.densities.families import GLM_FAMILIES
from likelihax.support.numerics.links import LINKS, Parameter
from tests.cases import close, flat, status

RNG = np.random.default_rng(0)
LABELS = np.arange(300) % 2


@pytest.mark.parametrize(
    ("density", "frozen"),
    [
        (lhx.Gaussian(), lambda p: scipy.stats.norm(p.mean, np.sqrt(p.var)).logpdf),
        (lhx.Gamma(), lambda p: scipy.stats.gamma(p.shape, scale=1 / p.rate).logpdf),
        (lhx.Exponential(), lambda p: scipy.stats.expon(scale=1 / p.rate).logpdf),
        (lhx.Poisson(), lambda p: scipy.stats.poisson(p.rate).logpmf),
        (lhx.Bernoulli(), lambda p: scipy.stats.bernoulli(p.prob).logpmf),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_density_and_its_family_agree_with_scipy(density, frozen):
    params = density.Params(*RNG.uniform(0.1, 0.9, (len(density.Params._fields), 3)))
    x = np.asarray(density.sample(params, jax.random.key(0), 50), float)
    expected = frozen(params)(x).sum(axis=1)
    close(density(params, x), expected, 1e-12)
    close(Elementwise.log_prob(density, density.add_class_axis(params), x, None), expected, 1e-12)


@pytest.mark.parametrize("name", LINKS)
def test_the_forms_of_a_link_agree(name):
    link, value = LINKS[name], jnp.array([0.01, 0.4, 0.93])
    eta = link.of(value)
    close([link.value(eta), link.log(eta), link.log_complement(eta)], [value, np.log(value), np.log1p(-value)], 1e-13)
    close(link.slope(eta), jax.vmap(jax.grad(link.value))(eta), 1e-13)


def gumbel(y, location, scale):
    z = (y - location) / scale
    return -z - jnp.exp(-z) - jnp.log(scale)


def weibull(y, scale, shape):
    return jnp.log(shape / scale) + (shape - 1) * jnp.log(y / scale) - (y / scale) ** shape


def draw_gumbel(key, location, scale):
    return location + scale * jax.random.gumbel(key, location.shape)


GUMBEL = lhx.family(gumbel, {"location": "identity", "scale": "log"}, sample=draw_gumbel)
WEIBULL = lhx.family(weibull, {"shape": "log", "scale": "log"}, support=(0, math.inf))
NORMAL = lhx.family(
    lambda y, mean, var: jax.scipy.stats.norm.logpdf(y, mean, jnp.sqrt(var)), {"mean": "identity", "var": "log"}
)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e7])
def test_one_function_is_a_model_that_starts_in_any_units(unit):
    x = RNG.gumbel(2000, 3, 300)
    close(flat(lhx.fit(GUMBEL, None, unit * x).params) / unit, scipy.stats.gumbel_r.fit(x), 1e-6)
    x = 40 * RNG.weibull(2.5, 300)
    shape, _, scale = scipy.stats.weibull_min.fit(x, floc=0)
    close(flat(lhx.fit(WEIBULL, None, unit * x).params), [shape, unit * scale], 0, 1e-4)


def test_one_function_is_a_density_for_classes_components_and_states():
    X = RNG.normal(size=(300, 2)) + 5 * LABELS[:, None]
    gaps = np.where(RNG.random(X.shape) < 0.1, np.nan, X)
    steps = lhx.sequences(list(X[RNG.permutation(300), 0].reshape(30, 10)))
    for model, data in (
        (lambda density: lhx.NaiveBayes(density, missing=True), (gaps, LABELS)),
        (lambda density: lhx.Mixture(density, 2), X),
        (lambda density: lhx.HMM(density, 2), steps),
    ):
        own, built_in = (lhx.fit(model(density), None, data) for density in (NORMAL, lhx.Gaussian()))
        assert status(own) == "CONVERGED" and own.names == built_in.names
        close(flat((own.params, own.stderr, own.loglik)), flat((built_in.params, built_in.stderr, built_in.loglik)))


def test_a_family_samples_streams_batches_and_is_saved(tmp_path):
    x = np.asarray(GUMBEL.sample(GUMBEL.Params(*np.array([[3.0], [2.0]])), jax.random.key(0), 2000))
    whole = lhx.fit(GUMBEL, None, x)
    assert (np.abs(flat(whole.params) - [3, 2]) < 4 * flat(whole.stderr)).all()
    close(flat(lhx.fit_stream(GUMBEL, None, lambda: np.split(x, 4)).params), flat(whole.params))
    close(flat(lhx.fit_batch(GUMBEL, None, np.stack([x, 2 * x]))[1].params), 2 * flat(whole.params))
    lhx.save(tmp_path / "fit.npz", whole)
    close(lhx.load(tmp_path / "fit.npz").params.scale, whole.params.scale, 0)


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda: lhx.fit(WEIBULL, None, [1, -2.0]), "-2 at row 1.*from 0 to inf"),
        (lambda: lhx.fit(lhx.family(gumbel, GUMBEL.family.links, discrete=True), None, [1, 2.5]), "whole numbers"),
        (lambda: lhx.fit(lhx.family(lambda y, a: -jnp.sum((y - a) ** 2), {"a": "identity"}), None, [1]), "elementwise"),
        (lambda: lhx.fit(GUMBEL, None, [1, 2], method="closed_form"), "has none"),
        (lambda: WEIBULL.sample(WEIBULL.Params(*np.ones((2, 1))), jax.random.key(0), 2), "sample="),
        (lambda: lhx.family(gumbel, {"scale": "exp"}), "link of 'scale' must be one of"),
        (lambda: lhx.family(gumbel, {"a b": "log"}), "'a b'"),
        (lambda: lhx.family(gumbel, ["scale"]), "links must"),
        (lambda: lhx.family(gumbel, {"scale": "log"}, support=(1, 0)), "support must"),
    ],
)
def test_misuse_of_a_family_is_named(work, message):
    with pytest.raises(ValueError, match=message):
        work()


TEXTBOOK = {
    "gaussian": lambda y, eta, phi: -(phi.ln() + (y - eta) ** 2 / phi) / 2,
    "binomial": lambda y, eta, phi: y * eta - 60 * (1 + eta.exp()).ln(),
    "poisson": lambda y, eta, phi: y * eta - eta.exp(),
    "negative_binomial": lambda y, eta, phi: (
        math.prod((1 + j * phi for j in range(y)), start=Decimal(1)).ln()
        + y * eta
        - (y + 1 / phi) * (1 + phi * eta.exp()).ln()
    ),
}


@pytest.mark.parametrize("name", TEXTBOOK)
def test_written_derivatives_match_differences_of_150_digits_far_into_the_tails(name):
    family, h = GLM_FAMILIES[name], Decimal("1e-25")
    for y, eta, log_phi in itertools.product([0, 3, 60], [-100, -1, 4, 40], [-40, -18, 0, 25]):
        with localcontext(prec=150):
            f = {
                (i, j): TEXTBOOK[name](y, eta + i * h, (log_phi + j * h).exp()) for i in (-1, 0, 1) for j in (-1, 0, 1)
            }
            exact = [
                (f[1, 0] - f[-1, 0]) / (2 * h),
                (2 * f[0, 0] - f[1, 0] - f[-1, 0]) / h**2,
                (f[0, 1] - f[0, -1]) / (2 * h),
                (2 * f[0, 0] - f[0, 1] - f[0, -1]) / h**2,
                (f[1, -1] + f[-1, 1] - f[1, 1] - f[-1, -1]) / (4 * h**2),
            ]
        point = jnp.array([y, eta, log_phi], float)
        power, links = family.dispersion_power, map(LINKS.__getitem__, family.links.values())
        parameters = map(Parameter, links, (point[1], point[2] / power))
        slopes, curvatures = family.jet(family.response(point[0], 60), *parameters)
        written = [
            slopes[0],
            curvatures[0][0],
            slopes[-1] / power,
            curvatures[-1][-1] / power**2,
            curvatures[0][-1] / power,
        ]
        # In a negative binomial's derivatives in φ, terms of this size cancel.
        size = y + math.exp(min(eta, -log_phi))
        for part in range(5 if family.has_dispersion else 2):
            floor = 1e-14 * size if part in (2, 3) else 1e-70
            assert written[part] == pytest.approx(float(exact[part]), rel=1e-12, abs=floor), (y, eta, log_phi, part)
