"""Learning curves: their speed beside scikit-learn's, and Ng and Jordan's comparison."""

import json
import os
import pathlib
import warnings

import numpy as np

import likelihax as lhx
from benchmarks.timing import check, in_new_processes, once, warm

FIGURE = pathlib.Path(__file__).parents[1] / "docs" / "ng_jordan.png"
BAYES, LOGISTIC = "naive Bayes", "logistic regression"


def read_tasks():
    """In a discrete task every input is a category, and so is a missing value."""
    import pandas as pd

    folder = pathlib.Path(os.environ["LIKELIHAX_DATA"]) / "ng_jordan"
    for task in json.loads((folder / "tasks.json").read_text()):
        discrete = task["kind"] == "discrete"
        frame = pd.read_csv(folder / task["file"], **({"dtype": "category", "na_filter": False} if discrete else {}))
        yield task["name"], discrete, frame.drop(columns="y"), frame.y.astype(int)


def learning_curves():
    """Gaussian naive Bayes and ridge logistic regression on pima, 10 sizes by 100 splits"""
    if "LIKELIHAX_DATA" not in os.environ:
        print("  skipped: LIKELIHAX_DATA is not set")
        return True
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import learning_curve
    from sklearn.naive_bayes import GaussianNB
    from threadpoolctl import threadpool_limits

    X, y = next((X.to_numpy(), y.to_numpy()) for name, _, X, y in read_tasks() if name == "pima")
    models = {BAYES: lhx.NaiveBayes(lhx.Gaussian()), LOGISTIC: lhx.Logistic(penalty=lhx.ridge(1.0))}
    curves, seconds, compiling = warm(lambda: lhx.compare(X, y, models, progress=False))
    print(f"  likelihax: {seconds:.3f} s, and {seconds + compiling:.1f} s cold")

    def theirs(n_jobs):
        peers = GaussianNB(var_smoothing=0), LogisticRegression(solver="newton-cholesky", tol=1e-8)
        settings = {"train_sizes": curves.train_sizes, "cv": curves.splits, "n_jobs": n_jobs}
        return 1 - np.ravel([learning_curve(peer, X, y, **settings)[2] for peer in peers])

    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        serial, parallel = once(lambda: theirs(1)), warm(lambda: theirs(-1), 1)
    print(f"  scikit-learn's learning_curve: {serial.seconds:.1f} s, and {parallel.seconds:.1f} s on all cores")
    table = curves.to_frame()
    sound = table.status == "CONVERGED"
    print(f"  fits with a variance of zero, which are not compared: {np.sum(~sound)}")
    fast = check("  times as fast as the faster", min(serial.seconds, parallel.seconds) / seconds, at_least=10)
    return (
        check("  largest difference in an error", np.abs(table.error - serial.value)[sound].max(), at_most=1e-12)
        and fast
    )


def outcome(curves):
    mean, low, high = curves.difference(BAYES, LOGISTIC)
    early, late = (curves.train_sizes[clear].tolist() for clear in (high < 0, low > 0))
    crossings = [round(crossing.size) for crossing in curves.crossings(BAYES, LOGISTIC)]
    return (
        f"{mean[0]:+.3f} at {curves.train_sizes[0]} rows, {mean[-1]:+.3f} at {curves.train_sizes[-1]}; crosses at "
        f"{crossings}; clearly below 0 at {early}, above at {late}"
    )


def ng_jordan():
    """Ng and Jordan's 15 tasks: the error of naive Bayes less that of logistic regression, over 100 splits"""
    if "LIKELIHAX_DATA" not in os.environ:
        print("  skipped: LIKELIHAX_DATA is not set")
        return True
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(5, 3, figsize=(11, 13), layout="constrained")
    finite = True
    for (name, discrete, X, y), ax in zip(read_tasks(), panels.flat, strict=True):
        bayes = lhx.NaiveBayes(lhx.Categorical()) if discrete else lhx.GDA("tied_diag", shrinkage=0.01)
        largest = min(4 * len(y) // 5, 1000)
        sizes = np.geomspace(min(6, largest // 3), largest, 10).round()
        timed = once(lambda: lhx.compare(X, y, {BAYES: bayes, LOGISTIC: lhx.Logistic()}, train_sizes=sizes))
        verdicts = timed.value.to_frame().status.value_counts().to_dict()
        print(f"  {name} ({timed.seconds:.0f} s): {outcome(timed.value)}\n    {verdicts}")
        finite &= "NONFINITE" not in verdicts
        timed.value.plot(ax=ax).set_title(f"{name} ({'discrete' if discrete else 'continuous'})")
        ax.get_legend().set_visible(ax is panels[0, 0])
    figure.savefig(FIGURE, dpi=80)
    print(f"  The figure is docs/{FIGURE.name}")
    return finite


def experiments():
    """The 15 tasks with few labels, with unlabelled rows, with 30% of the cells missing, and under a shift"""
    if "LIKELIHAX_DATA" not in os.environ:
        print("  skipped: LIKELIHAX_DATA is not set")
        return True
    print("| Task | Few labels | Unlabelled rows | 30% missing | Shifted |")
    for name, discrete, X, y in read_tasks():
        bayes = lhx.NaiveBayes(lhx.Categorical()) if discrete else lhx.GDA("tied_diag", shrinkage=0.01)
        if not discrete:  # A ridge needs columns of one size. This reads no label.
            X = (X - X.mean()) / X.std().replace(0, 1)
        models = {BAYES: bayes, LOGISTIC: lhx.Logistic(penalty=lhx.ridge(1.0)), "semi": lhx.semi_supervised(bayes)}
        largest, rarer = min(2 * len(y) // 3, 1000), int(y.mean() < 0.5)
        tests = {"gaps": lhx.Shift(missing=0.3), "shift": lhx.Shift(prior={rarer: 0.8, 1 - rarer: 0.2}, adapt=True)}
        sizes = [min(16, largest // 2), largest]
        curves = lhx.compare(X, y, models, train_sizes=sizes, splits=30, tests=tests, unlabelled=True, progress=False)

        def cell(first, second, position, test="plain"):
            mean, low, high = (part[position] for part in curves.difference(first, second, test=test))
            return f"**{100 * mean:+.1f}**" if low > 0 or high < 0 else f"{100 * mean:+.1f}"

        cells = cell(BAYES, LOGISTIC, 0), cell("semi", BAYES, 0), *(cell(BAYES, LOGISTIC, 1, test) for test in tests)
        print(f"| {name} | {' | '.join(cells)} |".replace("-", "−"))
    return True


def _text_curves(models):
    import pandas as pd
    from sklearn.feature_extraction.text import CountVectorizer

    path = pathlib.Path(os.environ["LIKELIHAX_DATA"], "sms_spam", "sms.tsv")
    messages = pd.read_csv(path, sep="\t", header=None, quoting=3)
    X = CountVectorizer().fit_transform(messages[1])
    curves, seconds, _ = once(lambda: lhx.compare(X, messages[0], models, progress=False))
    return seconds, curves.to_frame().groupby(["model", "train_size"]).error.mean().tolist()


def _our_text_curves():
    return _text_curves({BAYES: lhx.NaiveBayes(lhx.Multinomial()), LOGISTIC: lhx.Logistic(penalty=lhx.ridge(1.0))})


def _their_text_curves():
    from sklearn.linear_model import LogisticRegression
    from sklearn.naive_bayes import MultinomialNB

    return _text_curves({BAYES: MultinomialNB(), LOGISTIC: LogisticRegression()})


def first_text_curves():
    """A first `compare` of naive Bayes and ridge logistic regression on the sparse SMS data, 10 sizes by 100 splits"""
    if "LIKELIHAX_DATA" not in os.environ:
        print("  skipped: LIKELIHAX_DATA is not set")
        return True
    (ours, our_errors), (theirs, their_errors) = in_new_processes(_our_text_curves, _their_text_curves, rounds=1)[0]
    print(f"  likelihax: {ours:.3g} s; the same call with scikit-learn's models: {theirs:.3g} s")
    met = check("largest difference in a mean error", np.abs(np.subtract(our_errors, their_errors)).max(), at_most=1e-3)
    return check("times as long", ours / theirs, at_most=1.5) and met
