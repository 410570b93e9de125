import numpy as np
import pytest

import likelihax as lhx
from tests.models.test_contract import BINARY, CODES, COUNTS, LABELS, MIXED, PARTS, POSITIVE, REAL, WEIGHTS

RAW = REAL * [1e-4, 1e5] + [0, 1e7]
CASES = {
    "full": (lhx.GDA(), RAW),
    "tied, shrunk": (lhx.GDA("tied", 0.3), REAL),
    "full, shrunk": (lhx.GDA("full", 0.3), REAL),
    "diag, shrunk": (lhx.NaiveBayes(lhx.Gaussian(shrinkage=0.2)), RAW),
    "tied_diag": (lhx.GDA("tied_diag"), REAL),
    "bernoulli, on a bound": (lhx.NaiveBayes(lhx.Bernoulli(), smoothing=0), BINARY * (LABELS > 0)[:, None]),
    "bernoulli": (lhx.NaiveBayes(lhx.Bernoulli()), BINARY),
    "categorical": (lhx.NaiveBayes(lhx.Categorical(), penalty=lhx.pseudocounts(2, on="prior")), CODES),
    "multinomial": (lhx.NaiveBayes(lhx.Multinomial(), smoothing=0.5), COUNTS),
    "poisson": (lhx.NaiveBayes(lhx.Poisson()), COUNTS),
    "exponential": (lhx.NaiveBayes(lhx.Exponential()), POSITIVE),
    "columns with gamma, missing": (
        lhx.NaiveBayes(lhx.Columns(PARTS), missing=True),
        np.where(np.random.default_rng(0).random(MIXED.shape) < 0.2, np.nan, MIXED),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_each_closed_form_is_the_gradient_optimum(name):
    model, X = CASES[name]
    check = lhx.check_mle(model, (X, LABELS), WEIGHTS)
    assert check.ok and check.param_gap < 1e-5 and check.loglik_gap < 1e-9, check
    assert check.closed_form.steps == 0 and check.gradient.steps > 3


class OverNMinusOne(lhx.GDA):
    def closed_form(self, statistics):
        params = super().closed_form(statistics)
        return params._replace(cov=params.cov * (statistics.weight / (statistics.weight - 1))[:, None])


@pytest.mark.parametrize("weight", [1, 300])
def test_a_wrong_closed_form_fails(weight):
    check = lhx.check_mle(OverNMinusOne("diag"), (REAL, LABELS), np.full(90, weight))
    assert not check.ok and "FAILED" in repr(check)
    assert check.gradient.converged and not check.closed_form.converged
    # Each of the 6 variances loses n/4·(1/n)², to first order.
    np.testing.assert_allclose(check.loglik_gap, 6 / (4 * 30 * weight), rtol=0.05)
