"""One fit of a million rows from NumPy, beside the peers; how time and memory grow; and a stream."""

import numpy as np

import likelihax as lhx
from benchmarks.batches import logistic_sets, ours
from benchmarks.floors import Work, newton_work, report_floor
from benchmarks.timing import agree, check, in_working_precision, once, peak_megabytes, warm

N_ROWS, N_COLUMNS, N_CLASSES = 1_000_000, 50, 5
CHUNK_ROWS = 25_000
# Neighbouring columns have a correlation of 0.8.
MIXING = np.linalg.cholesky(0.8 ** np.abs(np.subtract.outer(range(N_COLUMNS), range(N_COLUMNS)))).T
COEF = np.random.default_rng(1).normal(scale=0.3, size=N_COLUMNS)
CENTRES = np.random.default_rng(2).normal(size=(N_CLASSES, N_COLUMNS))


def chunk(number, n_classes):
    rng = np.random.default_rng([number, 0])
    X = rng.standard_normal((CHUNK_ROWS, N_COLUMNS)) @ MIXING
    if n_classes == 2:
        return X, (rng.logistic(size=CHUNK_ROWS) < X @ COEF - 0.5).astype(int)
    y = rng.integers(n_classes, size=CHUNK_ROWS)
    return X + CENTRES[y], y


def rows(n_rows, n_classes):
    """Made a chunk at a time, so that the peak memory is the fit's."""
    X, y = np.empty((n_rows, N_COLUMNS)), np.empty(n_rows, int)
    for start in range(0, n_rows, CHUNK_ROWS):
        X[start : start + CHUNK_ROWS], y[start : start + CHUNK_ROWS] = chunk(start // CHUNK_ROWS, n_classes)
    return X, y


def tall_logistic():
    """Logistic regression, 1,000,000 rows by 50 correlated columns; the peers give no standard errors"""
    from glum import GeneralizedLinearRegressor
    from sklearn.linear_model import LogisticRegression

    X, y = rows(N_ROWS, 2)
    data = in_working_precision((X, y))
    result, seconds, _ = ours(lambda: lhx.fit(lhx.Logistic(), None, data), repeats=9)
    estimates, errors = np.hstack(result.check().params), np.hstack(result.stderr)
    peers = {
        "scikit-learn's newton-cholesky": lambda tol: LogisticRegression(C=np.inf, solver="newton-cholesky", tol=tol),
        "glum": lambda tol: GeneralizedLinearRegressor(family="binomial", alpha=0, gradient_tol=tol),
    }
    times, met = [], True
    for name, estimator in peers.items():
        # Each gets the loosest tolerance that brings it within a thousandth of a standard error.
        for tol in 10.0 ** -np.arange(4, 11):
            fitted = estimator(tol).fit(X, y)
            if (gap := np.max(np.abs(np.append(fitted.coef_, fitted.intercept_) - estimates) / errors)) <= 1e-3:
                break
        times.append(warm(lambda: estimator(tol).fit(X, y).coef_, repeats=3).seconds)
        print(f"  {name}, tol {tol:g}: {times[-1]:.2f} s")
        met &= agree("  largest difference, in standard errors", gap, 1e-3)
    report_floor(Work(*newton_work(N_ROWS, N_COLUMNS + 1, hessians=1, gradients=5), 6 * X.nbytes), seconds)
    return check("times as fast as the faster", min(times) / seconds, at_least=4) and met


def tall_generative():
    """Tied GDA and Gaussian naive Bayes, 1,000,000 rows by 50 columns, 5 classes"""
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.naive_bayes import GaussianNB

    X, y = rows(N_ROWS, N_CLASSES)
    data, met = in_working_precision((X, y)), True
    # Of LinearDiscriminantAnalysis's solvers, lsqr is the fastest.
    cases = [
        (lhx.GDA("tied"), LinearDiscriminantAnalysis(solver="lsqr"), ("means_", "covariance_"), N_COLUMNS + 3),
        (lhx.NaiveBayes(lhx.Gaussian()), GaussianNB(var_smoothing=0), ("theta_", "var_"), 4),
    ]
    timings = [ours(lambda: lhx.fit(model, None, data), repeats=9) for model, *_ in cases]
    for (_, peer, fields, per_cell), (result, seconds, _) in zip(cases, timings, strict=True):
        peer_seconds = warm(lambda: peer.fit(X, y).classes_).seconds
        print(f"  scikit-learn's {type(peer).__name__}: {peer_seconds:.2f} s")
        params = getattr(result.check().params, "density", result.params[1:])
        gap = max(np.abs(own - getattr(peer, field)).max() for own, field in zip(params, fields, strict=True))
        met &= check("  times as fast", peer_seconds / seconds, at_least=5) & agree("  largest difference", gap, 1e-10)
        report_floor(Work(per_cell * X.size, 0, X.nbytes), seconds)
    return met


def more_rows():
    """Logistic regression on 1 and on 10 million rows"""
    data, seconds, peaks = in_working_precision(rows(10 * N_ROWS, 2)), [], []
    for n_rows in (N_ROWS, 10 * N_ROWS):
        seconds.append(ours(lambda: lhx.fit(lhx.Logistic(), None, [array[:n_rows] for array in data]).check()).seconds)
        peaks.append(peak_megabytes())
    print(f"  3,700 MB more of rows raised the peak by {peaks[1] - peaks[0]:.0f} MB, a second compilation included")
    return check("times as long", seconds[1] / seconds[0], at_most=12)


def more_fits():
    """10,000 and 100,000 logistic fits"""
    data = in_working_precision(logistic_sets(100_000))
    few, many = (
        ours(lambda: lhx.fit_batch(lhx.Logistic(), None, [array[:count] for array in data], progress=False), 9).seconds
        for count in (10_000, 100_000)
    )
    return check("times as long", many / few, at_most=12)


def stream():
    """Streamed fits of 10 GB of generated rows: 25 million by 50 columns, in 1,000 chunks"""
    passes, met = [], True

    def chunks(n_classes):
        passes.append(n_classes)
        return (in_working_precision(chunk(number, n_classes)) for number in range(1000))

    print(f"  making the rows once: {once(lambda: sum(1 for _ in chunks(2))).seconds:.0f} s")
    cases = [(lhx.GDA("tied"), N_CLASSES), (lhx.Logistic(), 2)]
    for model, n_classes in cases:
        passes.clear()
        result, seconds, _ = once(lambda: lhx.fit_stream(model, None, lambda: chunks(n_classes)).check())
        print(f"  {type(model).__name__}: {seconds:.0f} s, {len(passes)} passes, {int(result.n_obs):,} rows")
        if n_classes == 2:
            gaps = (result.params.coef - COEF) / result.stderr.coef
        else:
            gaps = (result.params.mean - CENTRES) * np.sqrt(result.n_obs / N_CLASSES)
        met &= check("  largest distance from the truth, in standard errors", np.abs(gaps).max(), at_most=4.5)
    return check("peak megabytes", peak_megabytes(), at_most=1_000, on_a_gpu=False) and met
