import csv

import chex
import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import naive_bayes
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression

import likelihax as lhx
from likelihax.densities import groups
from likelihax.support.inputs import sparse
from tests.cases import close, flat, status
from tests.models.test_contract import BINARY, COUNTS, LABELS, WEIGHTS


@pytest.fixture(scope="module")
def words():
    """30,000 documents over 100,000 words. Dense, they would take 24 GB."""
    rng = np.random.default_rng(0)
    y, rows = rng.integers(2, size=30_000), np.repeat(np.arange(30_000), 6)
    columns = (100_000 * rng.random(len(rows)) ** (3 + y[rows])).astype(int)
    return scipy.sparse.coo_array((np.ones(len(rows), int), (rows, columns)), shape=(30_000, 100_000)).tocsr(), y


@pytest.mark.parametrize(
    ("model", "X", "y"),
    [
        (lhx.Softmax(), COUNTS, LABELS),
        (lhx.GLM("poisson"), BINARY, COUNTS[:, 1]),
        (lhx.NaiveBayes(lhx.Bernoulli(), missing=True), np.where(COUNTS[:, :2] == 1, np.nan, BINARY), LABELS),
        (lhx.NaiveBayes(lhx.Poisson()), COUNTS, LABELS),
    ],
)
def test_sparse_is_dense(model, X, y):
    sparse, dense = (lhx.fit(model, None, (x, y), weights=WEIGHTS) for x in (scipy.sparse.csc_matrix(X), X))
    chex.assert_trees_all_close(*((fit.params, fit.cov, fit.loglik) for fit in (sparse, dense)), rtol=1e-7, atol=1e-10)
    predict = jax.jit(getattr(model, "predict_proba", model.predict))
    close(predict(dense.params, lhx.sparse(scipy.sparse.coo_array(X))), predict(dense.params, X), 1e-12)


def test_a_batch_shares_a_sparse_matrix():
    responses = BINARY.T
    sparse, dense = (
        lhx.fit_batch(lhx.Logistic(), None, (X, responses), over="data[1]")
        for X in (scipy.sparse.csr_array(COUNTS), COUNTS)
    )
    close(flat((sparse.params, sparse.stderr)), flat((dense.params, dense.stderr)), 1e-8)


def test_naive_bayes_on_100_000_words(words):
    X, y = words
    for density, peer, x in (
        (lhx.Multinomial(), naive_bayes.MultinomialNB(), X),
        (lhx.Bernoulli(), naive_bayes.BernoulliNB(), X > 0),
    ):
        model = lhx.NaiveBayes(density)
        result = lhx.fit(model, None, (x, y))
        assert status(result) == "CONVERGED" and result.cov is None
        close(model.predict_proba(result.params, x), peer.fit(x, y).predict_proba(x), 1e-9)


def test_verdicts_without_a_hessian(words):
    X, y = words
    result = lhx.fit(lhx.Logistic(), None, words, penalty=lhx.ridge(1.0))
    assert status(result) == "CONVERGED" and result.cov is None
    close(result.params.coef, LogisticRegression(solver="newton-cg", tol=1e-12).fit(X, y).coef_, 1e-4)
    with pytest.warns(lhx.FitWarning, match="MAX_STEPS"):
        lhx.fit(lhx.Logistic(), None, words, penalty=lhx.ridge(1.0), max_steps=3)
    with pytest.warns(lhx.FitWarning, match="UNBOUNDED"):
        free = lhx.fit(lhx.Logistic(), None, words, penalty=lhx.ridge(0.0), max_steps=20)
    seen_in = [X[y == label].sum(axis=0) > 0 for label in (0, 1)]
    assert np.array_equal(free.flagged.coef, seen_in[0] != seen_in[1])


def test_bad_entries_are_named():
    X = scipy.sparse.csr_array([[0, 1.0], [2, 0]])
    with pytest.raises(ValueError, match="2 at row 1, column 0.*X > 0"):
        lhx.fit(lhx.NaiveBayes(lhx.Bernoulli()), None, (X, [0, 1]))
    with pytest.raises(ValueError, match="NaN at row 0, column 1"):
        lhx.fit(lhx.Logistic(), None, (X * np.nan, [0, 1]))
    with pytest.raises(ValueError, match="toarray"):
        lhx.fit(lhx.GDA(), None, (X, [0, 1]))


def test_sms_spam(data_folder):
    frame = pd.read_csv(data_folder / "sms_spam/sms.tsv", sep="\t", names=["label", "text"], quoting=csv.QUOTE_NONE)
    X, y = CountVectorizer().fit(frame.text[:4000]).transform(frame.text), (frame.label == "spam").to_numpy()
    for model, x, errors in (
        (lhx.NaiveBayes(lhx.Bernoulli()), X > 0, 37),
        (lhx.NaiveBayes(lhx.Multinomial()), X, 23),
        (lhx.Logistic(penalty=lhx.ridge(1.0)), X, 30),
    ):
        params = lhx.fit(model, None, (x[:4000], y[:4000])).params
        assert np.sum(model.predict(params, x[4000:]) != y[4000:]) == errors


def test_large_counts_are_summed_in_runs_and_by_class_as_small_ones_are_at_once(monkeypatch):
    rng = np.random.default_rng(0)
    counts = rng.poisson(0.3, (200, 30)) * rng.choice([0, 1, 0.5, 300], (200, 1))  # with empty rows, at the ends too
    counts[[0, -1]], labels, weights = 0, rng.integers(3, size=200), rng.integers(3, size=200)
    model = lhx.NaiveBayes(lhx.Multinomial())
    dense = lhx.fit(model, None, (counts, labels), weights=weights, stderr=False)
    monkeypatch.setattr(sparse, "_RUN", 50)
    monkeypatch.setattr(groups, "_ENTRIES_WORTH_A_PRODUCT", 10)
    found = lhx.fit(model, None, (scipy.sparse.csr_array(counts), labels), weights=weights, stderr=False)
    close([found.loglik, *flat(found.params)], [dense.loglik, *flat(dense.params)], 0, 1e-12)
