"""Every family's density, tails, quantiles, moments and sampler, beside SciPy's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import likelihax as lhx
from likelihax.densities.families import FAMILIES
from tests.cases import close, flat, status, two_derivatives

CASES = [
    ("gaussian", dict(mean=3e4, sd=20), stats.norm(3e4, 20)),
    ("student_t", dict(location=1, scale=2, df=4.5), stats.t(4.5, 1, 2)),
    ("student_t", dict(location=0, scale=1, df=3000), stats.t(3000)),
    ("lognormal", dict(median=40, sigma=0.7), stats.lognorm(0.7, scale=40)),
    ("weibull", dict(scale=300, shape=1.4), stats.weibull_min(1.4, scale=300)),
    ("loglogistic", dict(scale=0.01, shape=6), stats.fisk(6, scale=0.01)),
    ("exponential", dict(mean=7), stats.expon(scale=7)),
    ("poisson", dict(mean=3.5), stats.poisson(3.5)),
    ("poisson", dict(mean=4000), stats.poisson(4000)),
    ("gamma", dict(mean=5, dispersion=2), stats.gamma(0.5, scale=10)),
    ("gamma", dict(mean=5, dispersion=1e-3), stats.gamma(1000, scale=5e-3)),
    ("inverse_gaussian", dict(mean=2, dispersion=0.25), stats.invgauss(0.5, scale=4)),
    ("negative_binomial", dict(mean=12, dispersion=0.4), stats.nbinom(2.5, 2.5 / 14.5)),
    ("binomial", dict(mean=0.3, trials=200), stats.binom(200, 0.3)),
    ("beta", dict(mean=0.2, precision=30), stats.beta(6, 24)),
]
EACH = pytest.mark.parametrize(("name", "given", "peer"), CASES, ids=[case[0] for case in CASES])


def test_every_family_has_a_case():
    assert {case[0] for case in CASES} == FAMILIES.keys()


@EACH
def test_the_functions_are_scipys_far_into_both_tails(name, given, peer):
    family, discrete = lhx.family(name), hasattr(peer, "pmf")
    small = np.array([1e-30, 1e-12, 1e-3, 0.3, 0.5])
    y = np.r_[peer.ppf(small), peer.isf(small[1:]), 1.3 * peer.isf(1e-12) if name != "beta" else 0.99]
    close(family.logpdf(y, **given), (peer.logpmf if discrete else peer.logpdf)(y), 1e-11, 1e-10)
    with np.errstate(divide="ignore"):
        below, above = peer.logcdf(y), peer.logsf(y) if name != "loglogistic" else peer.logcdf(1e-4 / y)
    for ours, theirs, other in ((family.logcdf, below, above), (family.logsf, above, below)):
        expected = np.where(theirs > other, special.log1p(-np.exp(np.minimum(other, -0.1))), theirs)
        close(ours(y, **given)[np.isfinite(expected)], expected[np.isfinite(expected)], 1e-300, 1e-8)
    q = np.r_[small, 0.9, 1 - 2.0**-30]
    close(family.quantile(q, **given), np.r_[peer.ppf(q[:-1]), peer.isf(2.0**-30)], 1e-14, 1e-7)
    close([family.mean(**given), family.variance(**given)], peer.stats(), 1e-15, 1e-12)
    assert family.logcdf([-np.inf, np.inf], **given).tolist() == family.logsf([np.inf, -np.inf], **given).tolist()
    assert family.logcdf([-np.inf, np.inf], **given).tolist() == [-np.inf, 0]


def test_tails_go_on_where_the_probability_underflows():
    close(lhx.family("gamma").logsf(5000, mean=2, dispersion=0.5), np.log1p(5000) - 5000, 1e-10)
    counts = np.arange(2001, 2100)
    close(lhx.family("poisson").logsf(2000, mean=3), special.logsumexp(stats.poisson.logpmf(counts, 3)), 1e-9)
    close(lhx.family("binomial").logcdf(0, mean=0.5, trials=5000), 5000 * np.log(0.5), 1e-9)


@functools.partial(jax.jit, static_argnums=0)
def logsf_and_derivatives(name, y, point):
    def logsf(point):
        return lhx.family(name).logsf(y, **dict(zip(FAMILIES[name].links, point, strict=True)))

    return two_derivatives(logsf, point)


@pytest.mark.parametrize(
    ("name", "y", "point"),
    [("gamma", 2.5, [1.0, 1.0]), ("gamma", 0.3, [2.0, 0.5]), ("student_t", 0.0, [0.0, 1, 3]), ("beta", 0.7, [0.5, 2])],
)
def test_tails_have_two_derivatives_even_at_whole_shapes(name, y, point):
    at, steps = functools.partial(logsf_and_derivatives, name, y), 1e-5 * np.eye(len(point))
    _, gradient, information = at(np.array(point))
    close(gradient, [(at(point + step)[0] - at(point - step)[0]) / 2e-5 for step in steps], 1e-7)
    close(information, [(at(point - step)[1] - at(point + step)[1]) / 2e-5 for step in steps], 1e-6)


def draws(family, given, n=4000):
    values = (jnp.full(n, given[name], float) for name in family.family.links)
    return np.asarray(family.family.sample(jax.random.key(1), *values, trials=given.get("trials", 1)))


@EACH
def test_samples_follow_the_distribution(name, given, peer):
    y, rng = draws(lhx.family(name), given), np.random.default_rng(0)
    uniforms = peer.cdf(y) - (rng.random(len(y)) * peer.pmf(y) if hasattr(peer, "pmf") else 0)
    assert stats.kstest(uniforms, "uniform").pvalue > 1e-3


COUNTS = np.arange(400.0)
NB, POISSON = stats.nbinom(2, 0.25).pmf(COUNTS), stats.poisson(6).pmf(COUNTS)
OF_COUNTS = {
    "inflated": (lhx.zero_inflated("poisson"), dict(mean=6, zero=0.2), 0.8 * POISSON + 0.2 * (COUNTS == 0)),
    "hurdle": (
        lhx.hurdle("negative_binomial"),
        dict(mean=6, dispersion=0.5, zero=0.01),
        np.where(COUNTS == 0, 0.01, 0.99 * NB / (1 - NB[0])),
    ),
    "without zero": (lhx.truncated("poisson", low=1), dict(mean=6), POISSON * (COUNTS >= 1)),
    "both ends": (lhx.truncated("poisson", 2.5, 9), dict(mean=6), POISSON * (COUNTS >= 3) * (COUNTS <= 9)),
    "far out": (lhx.truncated("poisson", low=60), dict(mean=6), POISSON * (COUNTS >= 60)),
}


@pytest.mark.parametrize("case", OF_COUNTS)
def test_wrapped_counts_agree_with_enumeration(case):
    family, given, mass = OF_COUNTS[case]
    mass = mass / mass.sum()
    close(np.exp(family.logpdf(COUNTS, **given)), mass, 1e-200, 1e-10)
    close(np.exp(family.logcdf(COUNTS + 0.5, **given)), np.cumsum(mass), 1e-200, 1e-10)
    close(np.exp(family.logsf(COUNTS[:99], **given)), np.cumsum(mass[::-1])[::-1][1:100], 1e-200, 1e-10)
    close(family.quantile([0.005, 0.5, 0.99], **given), np.searchsorted(np.cumsum(mass), [0.005, 0.5, 0.99]), 0)
    mean, variance = mass @ COUNTS, mass @ (COUNTS - mass @ COUNTS) ** 2
    close([family.mean(**given), family.variance(**given)], [mean, variance], 1e-9)
    close(draws(family, given).mean(), mean, 4 * np.sqrt(variance / 4000))


@pytest.mark.parametrize(("low", "high"), [(-1, 2), (30, None), (None, 0)])
def test_a_truncated_gaussian_is_scipys(low, high):
    family, given = lhx.truncated("gaussian", low, high), dict(mean=0, sd=1)
    peer = stats.truncnorm(-np.inf if low is None else low, np.inf if high is None else high)
    y = peer.ppf([1e-3, 0.4, 0.999])
    close([own(y, **given) for own in (family.logpdf, family.logcdf)], [peer.logpdf(y), peer.logcdf(y)], 1e-8)
    close([*family.quantile([1e-3, 0.4, 0.999], **given), family.mean(**given)], [*y, peer.mean()], 1e-9)


def test_a_continuous_family_gets_an_atom_at_zero():
    family, given, base = lhx.hurdle("gamma"), dict(mean=4, dispersion=0.5, zero=0.25), stats.gamma(2, scale=2)
    close(np.exp(family.logpdf([0, 3, -1], **given)), [0.25, 0.75 * base.pdf(3), 0])
    close(np.exp(family.logcdf([-1, 0, 3], **given)), [0, 0.25, 0.25 + 0.75 * base.cdf(3)])
    close(family.quantile([0.1, 0.625], **given), [0, base.median()])
    close(family.variance(**given), 0.75 * integrate.quad(lambda y: y**2 * base.pdf(y), 0, np.inf)[0] - 9)


@pytest.mark.parametrize(("name", "given", "peer"), [CASES[number] for number in (1, 4, 10, 12, 14)])
def test_a_family_is_a_model_that_starts_in_raw_units(name, given, peer):
    family = lhx.family(name)
    result = lhx.fit(family, None, peer.rvs(500, random_state=0))
    assert status(result) == "CONVERGED"
    assert np.all(np.abs(flat(result.params) - list(given.values())) < 4 * flat(result.stderr))


def test_a_name_is_a_density():
    rng, labels = np.random.default_rng(0), np.arange(400) // 200
    counts = rng.negative_binomial(8, 8 / (8 + np.array([3, 60])[labels]))
    apart = [lhx.fit(lhx.family("negative_binomial"), None, counts[labels == k]).params.mean for k in (0, 1)]
    close(lhx.fit(lhx.NaiveBayes("negative_binomial"), None, (counts, labels)).params.density.mean, flat(apart))
    close(lhx.fit(lhx.Mixture("negative_binomial", 2), None, counts).params.density.mean, flat(apart), rtol=0.03)


def test_gaussian_tails_are_a_bound_of_students_t():
    result = lhx.fit(lhx.family("student_t"), None, np.linspace(-1, 1, 50))
    assert status(result) == "AT_BOUND" and "degrees of freedom are infinite" in " ".join(result.summary().split())
