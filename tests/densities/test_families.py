"""Each distribution is written once, and a new one is a single function."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import likelihax as lhx
from likelihax.densities.elementwise import Elementwise
from likelihax.densities.links import LINKS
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
