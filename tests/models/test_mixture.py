import warnings

import jax
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import scipy.special
import scipy.stats
from sklearn.mixture import GaussianMixture

import likelihax as lhx
from tests.cases import close, flat, published, quietly, status

RNG = np.random.default_rng(0)
COMPONENTS = np.arange(120) % 3
POINTS = RNG.normal(size=(120, 2)) + np.array([[0, 0], [3, 1], [6, -2]])[COMPONENTS]
X = POINTS[:, 0]
TWO = lhx.Mixture(lhx.Gaussian(), 2)


def two(means, variances=(1.0, 1.0)):
    return TWO.Params(np.full(2, 0.5), TWO.density.Params(np.vstack(means) * 1.0, np.vstack(variances) * 1.0))


def test_each_em_step_is_scikit_learns_and_none_lowers_the_objective():
    model = lhx.Mixture(lhx.MultivariateGaussian(), 3)
    start = model.Params(np.full(3, 1 / 3), model.density.Params(POINTS[:3], np.stack([np.eye(2)] * 3)))
    with quietly():
        fits = [lhx.fit(model, start, POINTS, method="em", tol=0, max_steps=steps) for steps in range(30)]
    assert [fit.steps for fit in fits] == list(range(30)) and status(fits[3]) == "MAX_STEPS"
    assert np.diff([fit.objective for fit in fits]).min() > -1e-11
    settings = {"weights_init": start.proportion, "means_init": POINTS[:3], "precisions_init": start.density.cov}
    with warnings.catch_warnings(action="ignore"):
        peer = GaussianMixture(3, tol=0, reg_covar=0, max_iter=3, **settings).fit(POINTS)
    close(flat(fits[3].params), flat((peer.weights_, peer.means_, peer.covariances_)), 1e-12)
    close(fits[3].loglik, peer.score_samples(POINTS).sum(), 1e-10)
    close(model.posterior(fits[3].params, POINTS), peer.predict_proba(POINTS), 1e-12)
    assert np.array_equal(model.decode(fits[3].params, POINTS), peer.predict(POINTS))


def test_em_and_newton_meet_under_shrinkage_pseudocounts_and_a_fixed_proportion():
    model = lhx.Mixture(lhx.Gaussian(shrinkage=0.2), 3, penalty=lhx.pseudocounts(2, on="proportion"))
    options = {"constraints": {"proportion[0]": lhx.fixed()}, "weights": 1 + COMPONENTS}
    start = model.init(POINTS)._replace(proportion=np.array([0.2, 0.4, 0.4]))
    plain = lhx.fit(model, start, POINTS, method="em", tol=0, max_steps=300, **options)
    newton = lhx.fit(model, start, POINTS, method="newton", **options)
    assert status(plain) == status(newton) == "CONVERGED" and plain.params.proportion[0] == 0.2
    close(flat((plain.params, plain.stderr)), flat((newton.params, newton.stderr)), 1e-7)


def test_newton_finishes_where_em_crawls(pin):
    x = np.random.default_rng(6).normal(size=120) + 1.5 * (COMPONENTS == 0)
    finished = lhx.fit(TWO, two([0, 2]), x)
    assert status(finished) == "CONVERGED"
    with pytest.warns(lhx.FitWarning, match="MAX_STEPS"):
        lhx.fit(TWO, two([0, 2]), x, tol=0, max_steps=2 * int(finished.steps))
    pin("over compiled kernels")
    close(flat(lhx.fit(TWO, two([0, 2]), x, tol=0, max_steps=20_000).params), flat(finished.params))


def test_a_collapse_a_saddle_and_an_empty_component():
    with pytest.warns(lhx.FitWarning, match=r"UNBOUNDED.*density.var\[1,0\].*component 1 .*shrinkage"):
        collapsed = lhx.fit(TWO, two([0, 30]), np.r_[X[:-2], 30.1, 30.1])
    assert np.isfinite(collapsed.loglik)
    with pytest.warns(lhx.FitWarning, match="SINGULAR.*fewer components"):
        empty = lhx.fit(TWO, two([0, 1e4]), X)
    assert flat(empty.flagged).tolist() == [True, True, False, True, False, True]
    close(flat(empty.params.density)[::2], [X.mean(), X.var()])
    symmetric = lhx.fit(TWO, two([X.mean()] * 2, [X.var()] * 2), X)
    assert symmetric.converged and symmetric.loglik > empty.loglik + 1


def test_shrinkage_mends_a_collapse():
    assert lhx.fit(lhx.Mixture(lhx.Gaussian(shrinkage=0.01), 2), two([0, 30]), np.r_[X[:-2], 30.1, 30.1]).converged


def test_sparse_documents_without_a_hessian():
    rng = np.random.default_rng(1)
    topics = rng.dirichlet(np.full(200, 0.3), 3)
    counts = scipy.sparse.csr_array(rng.multinomial(rng.integers(20, 200, 120), topics[COMPONENTS]))
    model = lhx.Mixture(lhx.Multinomial(), 3, penalty=lhx.pseudocounts(0.5))
    start = jax.jit(model.init)(lhx.sparse(counts))
    result = lhx.fit(model, start, counts)
    assert status(result) == "UNCERTIFIED"
    assert len(set(zip(model.decode(result.params, counts).tolist(), COMPONENTS, strict=True))) == 3
    with pytest.warns(lhx.FitWarning, match="SINGULAR.*repeats another"):
        lhx.fit(model, jax.tree.map(lambda leaf: leaf * 0 + leaf.mean(axis=0), start), counts)


def test_starts_keep_the_best_and_units_do_not_matter():
    model = lhx.Mixture(lhx.Gaussian(), 3)
    init = jax.jit(model.init)
    close(init(POINTS * [1e-6, 1e6] + [0, 1e8]).proportion, init(POINTS).proportion, 1e-12)
    x = np.r_[X[:70] / 4, X[:10] / 4 + 9, X[:40] / 4 - 7]
    poor = lhx.fit(TWO, two([-2, 9]), x)
    assert poor.converged and lhx.fit(TWO, two([-2, 9]), x, starts=8).loglik > poor.loglik + 1


def test_three_coins(data_folder):
    (entry,), model = published(data_folder, "lihang_three_coins"), lhx.Mixture(lhx.Bernoulli(), 2)
    for name in "ab":
        share, *heads = entry["inputs"][f"start_{name}"]
        start = model.init([0, 1])
        start = model.Params(np.array([share, 1 - share]), start.density._replace(prob=np.c_[heads]))
        with pytest.warns(lhx.FitWarning, match="SINGULAR"):
            result = lhx.fit(model, start, entry["inputs"]["y"])
        close(flat(result.params)[[0, 2, 3]], entry["recomputed"][f"estimate_{name}"], 1e-9)
        close(result.loglik, entry["recomputed"]["loglik"])


def test_old_faithful(data_folder):
    entry, frame = published(data_folder, "faithful_waiting")
    result, known = lhx.fit(TWO, None, frame.waiting), entry["recomputed"]
    close(flat(result.params), flat((known["weights"], known["means"], np.square(known["sd"]))))
    close(result.loglik, entry["published"]["loglik"], 5e-4)

    known = published(data_folder, "faithful_bivariate")[0]["recomputed"]
    result = lhx.fit(lhx.Mixture(lhx.MultivariateGaussian(), 2), None, frame[["eruptions", "waiting"]])
    close(flat(result.params), flat((known["weights"], known["means"], known["covariances"])))
    assert result.names[2] == "density.mean[0,eruptions]"

    def equal_variance(p, x):
        return jax.nn.logsumexp(jax.scipy.stats.norm.logpdf(x[:, None], p["mean"], p["var"] ** 0.5), 1, p["share"])

    start = {"mean": np.array([50.0, 80]), "share": np.full(2, 0.5), "var": 30.0}
    result = lhx.fit(equal_variance, start, frame.waiting, constraints={"share": lhx.simplex(), "var": lhx.positive()})
    known = published(data_folder, "faithful_waiting_equal_variance")[0]["recomputed"]
    close(
        flat((result.params, result.loglik)), flat([known[k] for k in ("means", "weights", "variance", "loglik")]), 1e-5
    )


def test_semi_supervised_is_the_maximum_of_a_likelihood_written_in_scipy():
    model, y = lhx.semi_supervised(lhx.GDA("tied")), np.where(np.arange(120) < 9, COMPONENTS, -1)
    result = lhx.fit(model, None, (X, y))

    def loss(free):
        joint = scipy.special.log_softmax([0, *free[:2]]) + scipy.stats.norm.logpdf(X[:, None], free[2:5], free[5])
        return -np.where(y < 0, scipy.special.logsumexp(joint, axis=1), joint[np.arange(120), y]).sum()

    peer = scipy.optimize.minimize(loss, [0, 0, 0, 3, 6, 1])
    close([result.loglik, *result.params.mean[:, 0]], [-peer.fun, *peer.x[2:5]], 1e-5)
    supervised = lhx.fit(lhx.GDA("tied"), None, (X, COMPONENTS))
    close(flat(lhx.fit(model, None, (X, COMPONENTS)).cov), flat(supervised.cov), 1e-9)


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (TWO, (X, COMPONENTS), {}, "X alone"),
        (TWO, [1.0, np.nan], {}, "NaN at row 1.*missing=True"),
        (TWO, X, {"method": "closed_form"}, "has none"),
        (TWO, X, {"method": "em", "penalty": lhx.ridge(1.0)}, "EM cannot.*penalty"),
        (TWO, X, {"method": "em", "constraints": {"density.mean[0]": lhx.fixed()}}, "EM cannot.*constraints"),
        (lhx.GDA(), (X, COMPONENTS), {"method": "em"}, "no hidden variables"),
        (lhx.semi_supervised(lhx.GDA()), ([1, 2, 3], [0, -2, 1]), {}, "-2 at row 1.*-1 for unknown"),
        (lhx.semi_supervised(lhx.GDA()), ([1, 2, 3], [0, -1, 2]), {}, "no row of class 1"),
        (lhx.semi_supervised(lhx.GDA()), ([1, 2], [-1, -1]), {}, "lhx.Mixture"),
    ],
)
def test_bad_input_is_named(model, data, options, message):
    with pytest.raises(ValueError, match=message):
        lhx.fit(model, None, data, **options)


def test_a_spare_component_is_never_called_a_maximum_on_a_bound():
    def by_hand(p, x):
        return jax.nn.logsumexp(jax.scipy.stats.poisson.logpmf(x[:, None], p["rate"]), axis=1, b=p["share"])

    x = np.random.default_rng(1).poisson(1, size=(300, 30))
    underdispersed = x[x.var(axis=1) < 0.9 * x.mean(axis=1)]
    start = {"share": np.array([0.01, 0.99]), "rate": np.array([0.5, 1.5])}
    with quietly():
        built_in = lhx.fit_batch(lhx.Mixture(lhx.Poisson(), 2), None, underdispersed)
        own = lhx.fit_batch(
            by_hand, start, underdispersed, constraints={"share": lhx.simplex(), "rate": lhx.positive()}
        )
    for result, rates in ((built_in, built_in.params.density.rate[..., 0]), (own, own.params["rate"])):
        assert np.all(np.ptp(rates, axis=1)[result.converged] > 0.01)
        assert np.mean(result.status == lhx.Status.SINGULAR) > 0.8
