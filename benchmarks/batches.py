"""10,000 fits with standard errors and verdicts, from NumPy arrays, beside the peers."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax

import likelihax as lhx
from benchmarks.floors import Work, newton_work, report_floor
from benchmarks.timing import agree, check, in_working_precision, once, peak_megabytes, warm

N_FITS = 10_000


def logistic_sets(n_fits=N_FITS):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_fits, 200, 8))
    eta = np.einsum("fnd,fd->fn", X, rng.normal(scale=0.5, size=(n_fits, 8))) + rng.normal(scale=0.5, size=(n_fits, 1))
    return X, (rng.logistic(size=eta.shape) < eta).astype(float)


def ours(work, repeats=5):
    timed = warm(work, repeats)
    verdicts = timed.value.summary().splitlines()[0]
    costs = f"compile {timed.compile_seconds:.1f} s, peak {peak_megabytes():.0f} MB"
    print(f"  likelihax: {timed.seconds:.3f} s, {costs}; {verdicts}")
    return timed


def compare(peer, seconds, our_seconds, at_least, gap, largest_gap):
    print(f"  {peer}: {seconds:.2f} s")
    fast = check("  times as fast", seconds / our_seconds, at_least=at_least)
    return agree("  largest difference, in standard errors", gap, largest_gap) and fast


def statsmodels_loop(X, y):
    import statsmodels.api as sm

    fits = (sm.Logit(labels, design, check_rank=False).fit(disp=False) for design, labels in zip(X, y, strict=True))
    return np.array([(fit.params, fit.bse) for fit in fits]).swapaxes(0, 1)


@jax.jit
@jax.vmap
def optax_lbfgs(design, y):
    """Estimates only: no standard errors, and no verdict."""

    def loss(coef):
        return optax.sigmoid_binary_cross_entropy(design @ coef, y).mean()

    solver = optax.lbfgs()

    def step(carry):
        coef, state = carry
        value, grad = optax.value_and_grad_from_state(loss)(coef, state=state)
        update, state = solver.update(grad, state, coef, value=value, grad=grad, value_fn=loss)
        return coef + update, state

    def unfinished(carry):
        count, grad = optax.tree.get(carry[1], "count"), optax.tree.get(carry[1], "grad")
        return (count == 0) | ((count < 200) & (jnp.linalg.norm(grad) > 1e-6))

    start = jnp.zeros(design.shape[1])
    return jax.lax.while_loop(unfinished, step, (start, solver.init(start)))[0]


def logistic():
    """10,000 logistic fits, 200 rows by 8 columns"""
    from threadpoolctl import threadpool_limits

    X, y = logistic_sets()
    data = in_working_precision((X, y))
    result, seconds, _ = ours(lambda: lhx.fit_batch(lhx.Logistic(), None, data, progress=False), repeats=15)
    estimates, errors = np.column_stack(result.check().params), np.column_stack(result.stderr)
    design = np.concatenate([X, np.ones((*y.shape, 1))], axis=-1)

    with threadpool_limits(1):  # Threads only slow BLAS down at this size.
        loop = once(lambda: statsmodels_loop(design, y))
    gap = np.max(np.abs(loop.value - np.stack([estimates, errors])) / errors)
    met = compare("a statsmodels loop", loop.seconds, seconds, 130, gap, 1e-6)

    lbfgs = warm(lambda: optax_lbfgs(design, y), repeats=3)
    gap = np.max(np.abs(lbfgs.value - estimates) / errors)
    peer = f"vmap of optax's L-BFGS (compile {lbfgs.compile_seconds:.1f} s)"
    met &= compare(peer, lbfgs.seconds, seconds, 12, gap, 1e-3)
    report_floor(Work(*newton_work(200, 9, int(result.steps.sum())), X.nbytes + y.nbytes), seconds)
    return met


def separated():
    """The same logistic batch, with 2% of its members separated"""
    X, y = logistic_sets()
    clean = warm(lambda: lhx.fit_batch(lhx.Logistic(), None, (X, y), progress=False))
    bad = np.random.default_rng(1).choice(N_FITS, N_FITS // 50, replace=False)
    complete, partial = np.array_split(bad, 2)
    y[complete] = X[complete].sum(axis=-1) > 0
    X[partial, :, 0] = X[partial, :, 0] > 1
    y[partial] = np.maximum(y[partial], X[partial, :, 0])
    with warnings.catch_warnings(action="ignore", category=lhx.FitWarning):
        mixed = ours(lambda: lhx.fit_batch(lhx.Logistic(), None, (X, y), progress=False))
    named = np.array_equal(np.flatnonzero(mixed.value.status == lhx.Status.UNBOUNDED), np.sort(bad))
    print(f"  the clean batch: {clean.seconds:.3f} s; exactly the separated members are UNBOUNDED: {named}")
    return check("times as long as the clean batch", mixed.seconds / clean.seconds, at_most=2) and named


def weibull_terms(coef, intercept, shape, X, log_time, event, xp):
    z = shape * (log_time - intercept - X @ coef)
    return event * (xp.log(shape) + z - log_time) - xp.exp(z)


def iminuit_loop(X, log_time, event):
    from iminuit import Minuit

    fits = []
    for data in zip(X, log_time, event, strict=True):
        minuit = Minuit(lambda p: -weibull_terms(p[:2], p[2], p[3], *data, np).sum(), [0.0, 0.0, 0.0, 1.0])
        minuit.errordef, minuit.strategy, minuit.limits[3] = Minuit.LIKELIHOOD, 0, (0, None)
        fits.append(list(minuit.migrad().values))
    return np.array(fits)


def weibull_sets():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(N_FITS, 100, 2))
    failure = np.exp(1 + X @ [0.5, -0.3]) * rng.weibull(1.5, size=(N_FITS, 100))
    censoring = rng.exponential(8, size=failure.shape)
    return X, np.log(np.minimum(failure, censoring)), (failure < censoring).astype(float)


def fit_weibulls(sets):
    def loglik(p, data):
        return weibull_terms(p["coef"], p["intercept"], p["shape"], *data, jnp)

    start = {"coef": np.zeros(2), "intercept": 0.0, "shape": 1.0}
    return lhx.fit_batch(loglik, start, sets, constraints={"shape": lhx.positive()}, progress=False)


def weibull():
    """10,000 fits of a hand-written censored Weibull regression, 100 rows, 4 parameters"""
    data = weibull_sets()
    rounded = in_working_precision(data)
    result, seconds, compiling = ours(lambda: fit_weibulls(rounded), 15)
    estimates, errors = (np.column_stack(jax.tree.leaves(tree)) for tree in (result.check().params, result.stderr))
    with np.errstate(over="ignore"):
        loop = once(lambda: iminuit_loop(*data))
    # iminuit runs at its fastest strategy and its default tolerance, which leaves a few hundredths of an error.
    gap = np.max(np.abs(loop.value - estimates) / errors)
    met = compare("an iminuit loop, of migrad alone", loop.seconds, seconds, 150, gap, 0.1)
    met &= check("  times as fast, on the first call", loop.seconds / (seconds + compiling), at_least=10)
    report_floor(Work(*newton_work(100, 4, int(result.steps.sum())), sum(array.nbytes for array in data)), seconds)
    return met


def negative_binomial_loop(design, responses):
    import statsmodels.api as sm

    def fit(y):
        # Newton's method is its fastest, and on a few sets it fails from the default start.
        model = sm.NegativeBinomial(y, design, check_rank=False)
        result = model.fit(method="newton", disp=False)
        if not (result.mle_retvals["converged"] and np.isfinite(result.bse).all()):
            result = model.fit(method="bfgs", gtol=1e-9, maxiter=500, disp=False)
        return result.params, result.bse

    with warnings.catch_warnings(action="ignore"):
        return np.array([fit(y) for y in responses]).swapaxes(0, 1)


def negative_binomial():
    """20,000 negative-binomial regressions that share one design of 200 rows by 10 columns"""
    from threadpoolctl import threadpool_limits

    rng = np.random.default_rng(0)
    X, n_fits = rng.normal(size=(200, 10)), 20_000
    mean = np.exp(rng.normal(scale=0.2, size=(n_fits, 10)) @ X.T + rng.uniform(1.5, 4, size=(n_fits, 1)))
    size = 1 / rng.uniform(0.2, 1, size=(n_fits, 1))
    y = rng.negative_binomial(size, size / (size + mean))
    model = lhx.GLM("negative_binomial")
    result, seconds, _ = ours(lambda: lhx.fit_batch(model, None, (X, y), over="data[1]", progress=False))
    small = check("peak megabytes", peak_megabytes(), at_most=1_000, on_a_gpu=False)
    estimates, errors = np.column_stack(result.check().params), np.column_stack(result.stderr)
    with threadpool_limits(1):
        loop = once(lambda: negative_binomial_loop(np.column_stack([X, np.ones(len(X))]), y))
    gap = np.max(np.abs(loop.value - np.stack([estimates, errors])) / errors)
    return compare("a statsmodels loop", loop.seconds, seconds, 50, gap, 1e-4) and small


def single_fit():
    """One logistic fit, 200 rows by 8 columns, called from Python: the first in a new process, and later ones"""
    from threadpoolctl import threadpool_limits

    X, y = (array[0] for array in logistic_sets(1))
    data, design = in_working_precision((X, y)), np.column_stack([X, np.ones(len(X))])
    result, seconds, compiling = warm(lambda: lhx.fit(lhx.Logistic(), None, data), repeats=1001)
    print(f"  likelihax: {1e3 * seconds:.2f} ms, peak {peak_megabytes():.0f} MB")
    met = check("seconds for the first", compiling + seconds, at_most=2)
    with threadpool_limits(1):
        peer = warm(lambda: statsmodels_loop([design], [y]), repeats=1001)
    print(f"  statsmodels: {1e3 * peer.seconds:.2f} ms")
    estimates, errors = np.hstack(result.check().params), np.hstack(result.stderr)
    gap = np.max(np.abs(peer.value[:, 0] - [estimates, errors]) / errors)
    met &= check("  times as long", seconds / peer.seconds, at_most=3)
    report_floor(Work(*newton_work(200, 9, int(result.steps)), X.nbytes), seconds)
    return agree("  largest difference, in standard errors", gap, 1e-6) and met


def shared_design():
    """2,000 responses that share one X of 10,000 rows by 20 columns (a copy for each would take 3,200 MB)"""
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(10_000, 20)), rng.integers(2, size=(2_000, 10_000), dtype=np.uint8) == 1
    ours(lambda: lhx.fit_batch(lhx.Logistic(), None, (X, y), over="data[1]", progress=False))
    return check("peak megabytes", peak_megabytes(), at_most=1_600, on_a_gpu=False)
