import itertools
import warnings

import jax
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import statsmodels.api as sm

import likelihax as lhx
from tests.cases import D8, P6, assert_d8, close, flat, quietly, status

LINKS = {
    "identity": sm.families.links.Identity(),
    "log": sm.families.links.Log(),
    "logit": sm.families.links.Logit(),
    "probit": sm.families.links.Probit(),
    "cloglog": sm.families.links.CLogLog(),
    "inverse": sm.families.links.InversePower(),
}
FAMILIES = {
    "gaussian": sm.families.Gaussian,
    "binomial": sm.families.Binomial,
    "poisson": sm.families.Poisson,
    "gamma": sm.families.Gamma,
    "inverse_gaussian": sm.families.InverseGaussian,
    "negative_binomial": sm.families.NegativeBinomial,
}
N = 400


def distribution(family, mean, dispersion, trials):
    return {
        "gaussian": lambda: scipy.stats.norm(mean, dispersion**0.5),
        "binomial": lambda: scipy.stats.binom(trials, mean),
        "poisson": lambda: scipy.stats.poisson(mean),
        "gamma": lambda: scipy.stats.gamma(1 / dispersion, scale=mean * dispersion),
        "inverse_gaussian": lambda: scipy.stats.invgauss(mean * dispersion, scale=1 / dispersion),
        "negative_binomial": lambda: scipy.stats.nbinom(1 / dispersion, 1 / (1 + dispersion * mean)),
    }[family]()


def log_density(frozen, y):
    return frozen.logpmf(y) if hasattr(frozen, "pmf") else frozen.logpdf(y)


PAIRS = list(itertools.product(FAMILIES, LINKS))


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_every_family_and_link_agrees_with_statsmodels(pair):
    family, link = pair
    rng = np.random.default_rng(1)
    X, offset, trials = rng.uniform(-1, 1, (N, 2)), rng.uniform(-0.02, 0.02, N), rng.integers(1, 9, N)
    eta = LINKS[link](0.5) + LINKS[link].deriv(np.array(0.5)) * X @ [0.1, -0.06] + offset
    true_dispersion = 1.5 if family == "negative_binomial" else 0.05
    y = distribution(family, LINKS[link].inverse(eta), true_dispersion, trials).rvs(random_state=rng)
    model, data = lhx.GLM(family, link), (X, (y, trials) if family == "binomial" else y, offset)
    result = lhx.fit(model, None, data)
    assert status(result) == "CONVERGED"

    dispersion = float(result.params.dispersion or 1)
    shape, scale = ({"alpha": dispersion}, 1) if family == "negative_binomial" else ({}, dispersion)
    with warnings.catch_warnings(action="ignore"):
        endog = np.column_stack([y, trials - y]) if family == "binomial" else y
        peer = sm.GLM(
            endog, sm.add_constant(X, False), FAMILIES[family](LINKS[link], check_link=False, **shape), offset
        )
        theirs = peer.fit(tol=1e-13, tol_criterion="params", start_params=[0, 0, LINKS[link](0.5)], maxiter=300)
    close(flat(result.params)[:3], theirs.params, 1e-8)
    close(np.linalg.inv(result.cov)[:3, :3], -peer.hessian(theirs.params, scale, observed=True), 1e-4, 1e-6)
    mean, deviance = jax.jit(lambda params: (model.predict(params, X, offset), model.deviance(params, data)))(
        result.params
    )
    close(mean, theirs.mu, 1e-8)
    close(deviance, theirs.deviance, rtol=1e-9)

    def loglik(dispersion):
        return log_density(distribution(family, theirs.mu, dispersion, trials), y).sum()

    close(result.loglik, loglik(dispersion), 1e-8)
    if result.params.dispersion is not None:
        close(np.log(dispersion), scipy.optimize.minimize_scalar(lambda s: -loglik(np.exp(s)), (-1, 0)).x, 1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_samples_have_the_familys_moments(family):
    model, X = lhx.GLM(family, "log"), np.zeros(40_000)
    params = model.init(([0, 1], [1, 1]))._replace(intercept=np.log(0.7))
    params = params if params.dispersion is None else params._replace(dispersion=0.4)
    draws = jax.jit(lambda key: model.sample(params, key, X, trials=5))(jax.random.key(0))
    close([draws.mean(), draws.var()], distribution(family, 0.7, 0.4, 5).stats(), rtol=0.04)


def test_small_cases():
    assert_d8(lhx.fit(lhx.GLM("binomial"), None, D8))
    grouped = lhx.fit(lhx.GLM("binomial"), None, ([0, 1], ([1, 3], 4)))
    close(flat((grouped.params, grouped.stderr)), [2.197225, -1.098612, 1.632993, 1.154701])
    result = lhx.fit(lhx.GLM("poisson"), None, P6)
    close(flat((result.params, result.stderr)), [0.360752, 0.168186, 0.143066, 0.543094])
    close(flat(lhx.sandwich(lhx.GLM("poisson"), result, P6).stderr), [0.146718, 0.495081])
    result = lhx.fit(lhx.GLM("gaussian"), None, P6)
    close([result.loglik, result.aic], [-12.852707, 31.705414])


def test_poisson_verdicts_in_one_batch():
    sets = [
        ([0, 0, 1, 1], [2, 3, 0, 0]),
        ([0, 1], [2, 5]),
        ([0, 0, 1000, 1000], [1e6, 3e6, 2e7, 4e7]),
        ([0, 1], [1, -1]),
    ]
    data, weights = lhx.pad(sets)
    with pytest.warns(lhx.FitWarning, match="(?s)only zero counts.*-1 at row 1"):
        result = lhx.fit_batch(lhx.GLM("poisson"), None, data, weights=weights)
    assert [status(member) for member in result] == ["UNBOUNDED", "CONVERGED", "CONVERGED", "NONFINITE"]
    assert flat(result[0].flagged).tolist() == [True, False]
    close(flat((result[1].params, result[1].stderr)), [0.916291, 0.693147, 0.836660, 0.707107])
    close(flat(result[2].params), [0.002708050, 14.508658])


def test_dispersions_on_the_edge():
    result = lhx.fit(lhx.GLM("negative_binomial"), None, (np.empty((6, 0)), [2, 3, 2, 3, 2, 3]))
    assert status(result) == "AT_BOUND"
    close([np.exp(result.params.intercept), result.loglik], [2.5, -8.710359])
    with pytest.warns(lhx.FitWarning, match="UNBOUNDED.*dispersion.*fits every row exactly"):
        lhx.fit(lhx.GLM("gaussian"), None, (P6[0], 0.3 * P6[0] + 1))


@pytest.mark.parametrize("link", ["probit", "cloglog"])
def test_separation_under_other_links(link):
    x = np.array([[0, 0, 0, 0, 1, 1, 1], [-9, -2, -1, 1, 2, 3, 900]])
    y = np.array([[0, 1, 0, 1, 1, 1, 1], [0, 0, 0, 1, 1, 1, 1]])
    with quietly():
        assert [status(fit) for fit in lhx.fit_batch(lhx.GLM("binomial", link), None, (x, y))] == ["UNBOUNDED"] * 2


def test_a_mean_never_leaves_its_range():
    model, data = lhx.GLM("poisson", "identity"), (P6[0], [0, 0, 0, 1, 5, 9])
    with pytest.warns(lhx.FitWarning, match='edge of its range. link="log"'):
        assert (model.predict(lhx.fit(model, None, data).params, P6[0]) >= 0).all()


def test_raw_units_and_a_column_of_ones():
    x, y = P6[0], P6[1] + 1
    plain = lhx.fit(lhx.GLM("gamma", "inverse"), None, (x, y))
    raw = lhx.fit(lhx.GLM("gamma", "inverse"), None, (1e6 * (x + 2000), 1e-9 * y))
    close(raw.params.coef / 1e3, plain.params.coef, rtol=1e-9)
    ones = lhx.fit(lhx.GLM("gamma", "inverse", intercept=False), None, (np.column_stack([x, 0 * x + 1]), y))
    close(flat((ones.params, ones.stderr)), flat((plain.params, plain.stderr)), 1e-9)


@pytest.mark.parametrize(
    ("family", "data", "message"),
    [
        ("poisson", ([0, 1], [1, -0.5]), "-0.5 at row 1.*at least 0"),
        ("negative_binomial", ([0, 1], [-1, 2]), "-1 at row 0"),
        ("gamma", ([0, 1], [1, 0]), "0 at row 1.*above 0"),
        ("gaussian", ([0, 1], [1, 0], [0, -np.inf]), "offset holds -inf at row 1"),
        ("gaussian", ([0, 1], [1, 0], [0]), "offset has 1"),
        ("binomial", ([0, 1], [1, 2]), r"2 at row 1.*\(successes, trials\)"),
        ("binomial", ([0, 1, 2], [[1, 2], [1, 2], [0, 2]]), r"\(successes, trials\)"),
        ("binomial", ([0, 1], ([1, 3], [2, 2])), "row 1 has 3 successes out of 2"),
        ("tweedie", D8, "family must be one of"),
    ],
)
def test_bad_input_is_named(family, data, message):
    with pytest.raises(ValueError, match=message):
        lhx.fit(lhx.GLM(family), None, data)
