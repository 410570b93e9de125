"""Mixtures and sequences, beside scikit-learn, hmmlearn and CRFsuite."""

import os
import tempfile
import warnings

import numpy as np

import likelihax as lhx
from benchmarks.batches import ours
from benchmarks.timing import agree, check, peak_megabytes, warm


def twenty_steps(model, start, data):
    with warnings.catch_warnings(action="ignore", category=lhx.FitWarning):
        return ours(lambda: lhx.fit(model, start, data, method="em", tol=0, max_steps=20), 3)


def compare(peer, timed, seconds, at_least, gap):
    print(f"  {peer}: {timed.seconds:.2f} s")
    fast = check("  times as fast", timed.seconds / seconds, at_least=at_least)
    return agree("  largest difference in a mean", gap, 1e-8) and fast


def gaussian_mixture():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200_000, 10)) + rng.normal(size=(8, 10))[rng.integers(8, size=200_000)]
    model = lhx.Mixture(lhx.MultivariateGaussian(), 8)
    return model, model.Params(np.full(8, 1 / 8), model.density.Params(X[:8], np.stack([np.eye(10)] * 8))), X


def mixture():
    """Gaussian mixture, 200,000 by 10, 8 full components, 20 EM steps"""
    from sklearn.mixture import GaussianMixture

    model, start, X = gaussian_mixture()
    result, seconds, _ = twenty_steps(model, start, X)
    settings = {"weights_init": start[0], "means_init": start.density.mean, "precisions_init": start.density.cov}
    peer = GaussianMixture(8, tol=0, reg_covar=0, max_iter=20, init_params="random_from_data", **settings)
    with warnings.catch_warnings(action="ignore"):
        timed = warm(lambda: peer.fit(X), 3)
    return compare("scikit-learn", timed, seconds, 5, np.abs(peer.means_ - result.params.density.mean).max())


def gaussian_hmm(n_steps, n_columns=1):
    rng = np.random.default_rng(0)
    states = np.cumsum((rng.random(n_steps) < 0.1) * rng.integers(1, 4, n_steps)) % 4
    model = lhx.HMM(lhx.Gaussian(), 4)
    density = model.density.Params(np.tile([[-1.0], [1], [3], [7]], n_columns), np.full((4, n_columns), 2.0))
    start = model.Params(np.full(4, 0.25), 0.1 + 0.6 * np.eye(4), density)
    return model, start, 2.0 * states[:, None] + rng.normal(size=(n_steps, n_columns)) * n_columns**0.5


def hmm_of_columns():
    """The same with 4 columns"""
    return hmm(4)


def hmm(n_columns=1):
    """Gaussian HMM, 100,000 steps of one column, 4 states, 20 EM steps"""
    from hmmlearn.hmm import GaussianHMM

    model, start, x = gaussian_hmm(100_000, n_columns)
    result, seconds, _ = twenty_steps(model, start, lhx.sequences([x]))

    def theirs():
        peer = GaussianHMM(4, n_iter=20, tol=-np.inf, covars_prior=0, init_params="", implementation="scaling")
        peer.startprob_, peer.transmat_, (peer.means_, peer.covars_) = start
        return peer.fit(x)

    timed = warm(theirs)
    gap = np.abs(timed.value.means_ - result.params.density.mean).max()
    return compare("hmmlearn", timed, seconds, 6 if n_columns == 1 else 4, gap)


def long_chain():
    """The HMM of one column on a million steps, and then on four million"""
    seconds, memory = [], [peak_megabytes()]
    for n_steps in (1_000_000, 4_000_000):
        model, start, x = gaussian_hmm(n_steps)
        seconds.append(twenty_steps(model, start, lhx.sequences([x])).seconds)
        memory.append(peak_megabytes())
    small = check("times the memory", (memory[2] - memory[0]) / (memory[1] - memory[0]), at_most=5)
    return check("times the time", seconds[1] / seconds[0], at_most=5) and small


def tagger():
    """A CRF tagger: 25,147 words, 17 tags, ridge 0.2"""
    if "LIKELIHAX_DATA" not in os.environ:
        print("  skipped: LIKELIHAX_DATA is not set")
        return True
    from benchmarks import tagging

    corpus, model = tagging.Corpus(os.environ["LIKELIHAX_DATA"]), lhx.CRF(17, penalty=lhx.ridge(tagging.RIDGE))
    (train, test), (coded_train, coded_test) = corpus.as_features(), corpus.as_codes()
    with tempfile.TemporaryDirectory() as folder:
        trainer, path = corpus.crfsuite_trainer(), f"{folder}/tagger"
        timed = warm(lambda: trainer.train(path), 3)
        last, their_accuracy = trainer.logparser.last_iteration, corpus.crfsuite_accuracy(path)
    # CRFsuite runs at its default tolerance, and likelihax at the loosest that does at least as well.
    for tol in 10.0 ** -np.arange(4, 10):
        result, seconds, _ = ours(lambda: lhx.fit(model, None, train, tol=tol), 3)
        if result.objective >= -last["loss"]:
            break
    accuracy = tagging.accuracy(model, result.check().params, test)
    print(f"  tol {tol:g}, {result.n_free:,} parameters; accuracy {accuracy:.4f}, objective {result.objective:.4f}")
    print(f"  CRFsuite: {timed.seconds:.2f} s, {last['num']} steps; accuracy {their_accuracy:.4f}")
    met = check("  times as fast", timed.seconds / seconds, at_least=1.5)
    met &= check("  our objective less theirs", float(result.objective) + last["loss"], at_least=0)
    met &= check("  difference in accuracy, in points", 100 * abs(accuracy - their_accuracy), at_most=0.3)

    hmm = lhx.HMM(lhx.Categorical(), 17, smoothing=0.1)
    print(f"  an HMM tagger: accuracy {tagging.accuracy(hmm, lhx.fit(hmm, None, coded_train).params, coded_test):.4f}")
    return met
