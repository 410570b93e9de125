import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.special
import statsmodels.api as sm
from sklearn.linear_model import LogisticRegression

import likelihax as lhx
from tests.cases import D8, assert_d8, close, flat, status
from tests.models.test_contract import CODES, LABELS, MODELS, REAL, WEIGHTS, fitted

DATA = REAL, LABELS


def test_a_reference_class_gives_statsmodels_table():
    result, peer = lhx.fit(lhx.Softmax(reference=0), None, DATA), sm.MNLogit(LABELS, sm.add_constant(REAL)).fit(disp=0)
    # Errors come from the Hessian before the last step, which is √ε away.
    for ours, theirs, rtol in ((result.params, peer.params, 0), (result.stderr, peer.bse, 1e-7)):
        close(np.column_stack([ours.intercept, ours.coef]), np.vstack([np.zeros(3), theirs.T]), 1e-8, rtol)
    close([result.loglik, result.aic], [peer.llf, peer.aic], 1e-8)


@pytest.mark.parametrize(
    ("penalty", "options"),
    [(lhx.ridge(4.0), {"solver": "newton-cg"}), (lhx.lasso(4.0), {"solver": "saga", "l1_ratio": 1})],
)
def test_penalised_softmax_is_scikit_learns(penalty, options):
    peer = LogisticRegression(C=0.25, tol=1e-12, max_iter=100_000, random_state=0, **options).fit(*DATA)
    result = lhx.fit(lhx.Softmax(penalty=penalty), None, DATA)
    close(flat(result.params), flat((peer.coef_, peer.intercept_)))
    assert np.array_equal(result.params.coef == 0, peer.coef_ == 0)


def test_a_separated_or_empty_class_is_unbounded():
    for labels in (np.where(REAL[:, 0] > 2, 2, LABELS % 2), LABELS % 2):
        with pytest.warns(lhx.FitWarning, match="UNBOUNDED.*separated"):
            lhx.fit(lhx.Softmax(n_classes=3), None, (REAL, labels), weights=WEIGHTS)


def test_logistic_and_softmax_are_maximum_entropy_models():
    assert_d8(lhx.fit(lhx.MaxEnt(lambda x, y: y * jnp.array([x, 1]), 2), None, D8))
    ours, softmax = (MODELS[name][0].predict_proba(fitted(name).params, REAL) for name in ("maxent", "softmax"))
    close(ours, softmax, 1e-10)


def test_the_expectations_agree_and_nothing_that_meets_them_has_more_entropy():
    def features(x, y):
        return jnp.array([y == x[0], y * x[1], jnp.array([0.0, 1, -1])[x[0]] * (y == 2)])

    model, X, shares = lhx.MaxEnt(features, 3), CODES.astype(int), WEIGHTS / WEIGHTS.sum()
    params = lhx.fit(model, None, (X, LABELS), weights=WEIGHTS).params
    table = np.array([[[k == a, k * b, [0, 1, -1][a] * (k == 2)] for k in range(3)] for a, b in X], float)
    empirical, expected = model.expectations(params, (X, LABELS), WEIGHTS)
    close(empirical, shares @ table[np.arange(len(X)), LABELS], 1e-12)
    close(expected, empirical, 1e-12)
    assert not np.allclose(*model.expectations(params._replace(coef=params.coef + 1), (X, LABELS)))

    proba, entropy = np.asarray(model.predict_proba(params, X)), model.entropy(params, X, WEIGHTS)
    close(entropy, shares @ scipy.special.entr(proba).sum(axis=1), 1e-12)
    conditions = np.vstack([np.kron(np.eye(len(X)), np.ones(3)), (shares[:, None, None] * table).reshape(-1, 3).T])
    free = scipy.linalg.null_space(conditions)
    for move in np.random.default_rng(0).normal(size=(200, free.shape[1])) @ free.T:
        for size in (1e-3, 0.9):
            other = proba + size * proba.min() * move.reshape(-1, 3) / np.abs(move).max()
            assert shares @ scipy.special.entr(other).sum(axis=1) < entropy


def test_maxent_names_redundant_and_separating_features():
    model = lhx.MaxEnt(lambda x, y: jnp.array([y == 0, y == 1, x * y]), 2)
    with pytest.warns(lhx.FitWarning, match=r"SINGULAR.*coef\[0\], coef\[1\]\. .*same for every class"):
        lhx.fit(model, None, D8)
    with pytest.warns(lhx.FitWarning, match="UNBOUNDED"):
        lhx.fit(model, None, (D8[0], np.maximum(*D8)))
    assert status(lhx.fit(model, None, D8, penalty=lhx.ridge(1.0))) == "CONVERGED"
    with pytest.raises(ValueError, match="2 at row 0"):
        lhx.fit(model, None, (D8[0], D8[1] + 2))
