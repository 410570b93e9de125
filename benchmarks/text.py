"""Sparse counts: 200,000 documents over 100,000 words, from a SciPy matrix, beside scikit-learn."""

import jax
import numpy as np
import scipy.sparse
import scipy.special

import likelihax as lhx
from benchmarks.batches import ours
from benchmarks.timing import agree, check, once, warm

N_DOCUMENTS, N_WORDS, N_ENTRIES = 200_000, 100_000, 16_000_000


def documents(n_classes):
    """Zipf's law, with a fifth of each document's words drawn from a ranking of its class's own."""
    rng = np.random.default_rng(0)
    y, rows = rng.integers(n_classes, size=N_DOCUMENTS), np.repeat(np.arange(N_DOCUMENTS, dtype=np.int32), 100)
    ranks = (N_WORDS ** rng.random(len(rows))).astype(np.int32)
    words = (ranks + (rng.random(len(rows)) < 0.2) * 37 * y[rows]) % N_WORDS
    X = scipy.sparse.csr_array((np.ones(len(rows)), (rows, words.astype(np.int32))), shape=(N_DOCUMENTS, N_WORDS))
    assert X.nnz >= N_ENTRIES
    return X, y


def naive_bayes():
    """Multinomial naive Bayes, 200,000 by 100,000, 16 million entries, 20 classes"""
    from sklearn.naive_bayes import MultinomialNB

    X, y = documents(20)
    result, seconds, _ = ours(lambda: lhx.fit(lhx.NaiveBayes(lhx.Multinomial()), None, (X, y)))
    peer = warm(lambda: MultinomialNB().fit(X, y))
    print(f"  scikit-learn: {peer.seconds:.3f} s")
    converted = jax.device_put(lhx.sparse(X))
    resident = warm(lambda: lhx.fit(lhx.NaiveBayes(lhx.Multinomial()), None, (converted, y))).seconds
    print(f"  likelihax, on a matrix already converted: {resident:.3f} s, {peer.seconds / resident:.3g} times as fast")
    gap = np.abs(np.log(result.check().params.density.prob) - peer.value.feature_log_prob_).max()
    fast = check("  times as fast", peer.seconds / seconds, at_least=1)
    return agree("  largest difference in a log-probability", gap, 1e-10) and fast


def ridge_logistic():
    """Ridge logistic regression on that matrix, 2 classes"""
    from sklearn.linear_model import LogisticRegression

    X, y = documents(2)

    def objective(coef, intercept):
        return scipy.special.log_expit((2 * y - 1) * (X @ coef + intercept)).sum() - coef @ coef / 2

    result, seconds, _ = ours(lambda: lhx.fit(lhx.Logistic(), None, (X, y), penalty=lhx.ridge(1.0), tol=1e-10), 1)
    best = objective(*map(np.asarray, result.check().params))
    # The peer gets the loosest tolerance that leaves as little to gain. Its lbfgs takes six times as long to get
    # there, and liblinear penalises the intercept.
    for tol in 10.0 ** -np.arange(6, 13):
        peer = once(lambda: LogisticRegression(solver="newton-cg", tol=tol, max_iter=5000).fit(X, y))
        if (gap := (best - objective(peer.value.coef_[0], peer.value.intercept_[0])) / len(y)) <= 1e-10:
            break
    print(f"  scikit-learn's newton-cg, tol {tol:g}: {peer.seconds:.1f} s")
    print(f"    times as fast: {peer.seconds / seconds:.3g}")
    return agree("  difference in the objective, per row", abs(gap), 1e-10)
