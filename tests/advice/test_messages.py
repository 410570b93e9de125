"""Each mistake gets its advice, and each way of taking that advice then works without a complaint."""

import io
import math
import tempfile
from functools import partial

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse

import likelihax as lhx
from likelihax import fit, fit_batch, fit_frame
from tests.cases import D8, G4, LINE, SEPARATED, flat, heard, logistic, normal, quietly

RNG = np.random.default_rng(0)
N = 60
X, GROUP = RNG.normal(size=N), np.arange(N) // 6
FRAME = pd.DataFrame(
    {
        "x": X,
        "z": RNG.normal(size=N),
        "g": GROUP,
        "h": np.arange(N) % 6,
        "y": X + RNG.normal(size=10)[GROUP] + RNG.normal(size=6)[np.arange(N) % 6] + RNG.normal(size=N),
        "count": RNG.poisson(3, N),
        "n": 12,
        "yes": RNG.random(N) < 0.5,
        "time": RNG.weibull(2, N),
        "grade": np.arange(N) % 3,
        "w": RNG.random(N) + 0.5,
    }
)
Y, COUNT, YES, GRADE = (FRAME[name].to_numpy() for name in ("y", "count", "yes", "grade"))
TWICE, SPARSE, GAP = np.column_stack([X, X]), scipy.sparse.csr_array(COUNT[:, None]), np.where(X > 1, np.nan, X)
SHARES = np.where(X > 1, 0, FRAME.w / 2)
SETS, ONE_SIDED = [X[:20], X[20:]], (np.repeat([0.0, 1], 3), np.array([1, 2, 3, 0, 0, 0]))
APART = np.arange(9.0), np.arange(9) // 3
STEPS = lhx.sequences([[-1.0, 1, 2], [3.0, -2, -1]], [[0, 1, 1], [1, 0, 0]])
LM, LOGIT, POISSON, BINOMIAL = lhx.GLM("gaussian"), lhx.Logistic(), lhx.GLM("poisson"), lhx.GLM("binomial")
GAUSSIAN, WEIBULL, RIDGE, FIRTH = lhx.Gaussian(), lhx.Regression("weibull"), lhx.ridge(1.0), lhx.firth()
START, POSITIVE, KEY = {"mean": 0.0, "var": 1.0}, {"var": lhx.positive()}, jax.random.key(0)


def on(model, data, **options):
    return partial(fit, model, None, data, **options)


def own(loglik=normal, data=X, start=START, constraints=POSITIVE, **options):
    return partial(fit, loglik, start, data, constraints=constraints, **options)


def of(formula, model=LM, frame=FRAME, **options):
    return partial(fit_frame, model, formula, frame, **options)


def then(make, question):
    return lambda: question(make())


def after(function, model, data, *arguments, fitted=None, **options):
    """`function` of a fit of these data, which may itself have failed."""

    def call():
        with quietly():
            result = fit(model, None, data, **fitted or {})
        return function(model, result, data, *arguments, **options)

    return call


def ratio(*fits):
    return lambda: lhx.lr_test(*(make() for make in fits)).pvalue


def errors(make, *arguments, **options):
    return lambda: make().with_errors(*arguments, **options)


def reloaded(make, **options):
    with tempfile.TemporaryDirectory() as folder:
        lhx.save(f"{folder}/fit.npz", make())
        return lhx.load(f"{folder}/fit.npz", **options)


def squares(mean, x):
    return -((x - mean) ** 2) / 2


def laplace(y, scale):
    return -jnp.log(2 * scale) - jnp.abs(y) / scale


def mean_of_a_family(**given):
    model = lhx.Regression(lhx.family(laplace, {"scale": "log"}, **given))
    return model.predict({"scale": LOGIT.init(D8)}, X)


def linear(p, data):
    return squares(data[0] @ p, data[1])


def halve(x):
    return x / 2


def chunks(sizes=(30, 30)):
    return lambda: np.split(Y[: sum(sizes)], np.cumsum(sizes)[:-1])


def padded(weights_of):
    data, weights = lhx.pad(SETS)
    return fit_batch(GAUSSIAN, None, data, weights=weights_of(weights))


def masked(convert):
    data, weights = lhx.pad(SETS)
    return fit_batch(lambda mean, given: given[1] * squares(mean, given[0]), 0.0, (convert(data), weights))


def predicted(model, data, new):
    return lambda: model.predict_proba(fit(model, None, data).params, new)


def rates(**options):
    model = lhx.NaiveBayes(lhx.Poisson())
    return lambda: model.predict_proba(fit(model, None, ([0, 0, 0, 0], G4[1]), **options).params, [1])


def with_csv(chunked):
    text = pd.DataFrame({"y": Y}).to_csv(index=False)
    return lambda: lhx.fit_stream(GAUSSIAN, None, chunked(lambda: pd.read_csv(io.StringIO(text), chunksize=30)))


PLAIN, MIXED, REML = of("y ~ x"), of("y ~ x + (1 | g)"), of("y ~ x + (1 | g)", reml=True)
CROSSED, SLOPES = of("y ~ x + (1 | g) + (1 | h)"), of("y ~ x + (x | g)", frame=FRAME.assign(y=Y + X * (GROUP % 3) * 2))
CENSORED, ORDINAL = of("censored(time, yes) ~ x", WEIBULL), of("grade ~ x", lhx.Ordinal())
BLEND, HELD = lhx.blend(lhx.GDA("tied"), 0.5), {"constraints": {"coef": lhx.fixed()}}
FRACTIONS, COUNTS = {"weights": np.full(N, 1 / N)}, {"weights": 1 + GRADE}
SPARSE_LOGIT = lhx.MaxEnt(lambda x, y: jnp.ravel(x * y), 2)
SHUFFLED = FRAME.yes.sample(frac=1, random_state=0)

# The words of the advice; the mistake; and the ways to take it.
ADVICE = {
    # A fit that failed
    "ridge(1.0) if every class is present. With few columns, and rows that are in memory, penalty=lhx.firth()": (
        on(LOGIT, SEPARATED),
        *(on(model, SEPARATED, penalty=way) for model in (LOGIT, BINOMIAL) for way in (RIDGE, FIRTH)),
    ),
    "The classes are separated": (
        on(lhx.Softmax(), APART),
        *(on(model, APART, penalty=RIDGE) for model in (lhx.Softmax(), lhx.Ordinal())),
        on(lhx.Softmax(), APART, penalty=FIRTH),
    ),
    "collinear or constant. Drop one, or add penalty=lhx.ridge(1.0)": (
        on(LM, (TWICE, Y)),
        on(LM, (X, Y)),
        on(LM, (TWICE, Y), penalty=RIDGE),
    ),
    "add penalty=lhx.ridge(1.0) if any count is above 0": (
        on(POISSON, ONE_SIDED),
        on(POISSON, ONE_SIDED, penalty=RIDGE),
    ),
    "drop the term, or add penalty=lhx.ridge(1.0)": (
        on(lhx.Regression("poisson"), ONE_SIDED),
        on(lhx.Regression("poisson"), ONE_SIDED, penalty=RIDGE),
    ),
    'constraints={"dispersion": lhx.fixed()}': (
        on(LM, ([0, 1], [1, 3])),
        on(LM, ([0, 1], [1, 3]), constraints={"dispersion": lhx.fixed()}),
    ),
    'link="log" has no edge': (
        on(lhx.GLM("poisson", "identity"), (np.arange(4.0), [0, 0, 1, 9])),
        on(POISSON, (np.arange(4.0), [0, 0, 1, 9])),
    ),
    "features separate the classes. Drop them, or add penalty=lhx.ridge(1.0)": (
        on(SPARSE_LOGIT, SEPARATED),
        on(SPARSE_LOGIT, SEPARATED, penalty=RIDGE),
    ),
    "never seen. Add penalty=lhx.ridge(1.0)": (on(lhx.CRF(2), STEPS), on(lhx.CRF(2), STEPS, penalty=RIDGE)),
    "give the model shrinkage=0.1": (
        on(lhx.GDA(), ([1, 1, 4, 6], G4[1])),
        on(lhx.GDA(shrinkage=0.1), ([1, 1, 4, 6], G4[1])),
    ),
    "give a Gaussian density shrinkage=0.01": (
        on(lhx.Mixture(GAUSSIAN, 2), [0, 1, 2, 50]),
        on(lhx.Mixture(lhx.Gaussian(shrinkage=0.01), 2), [0, 1, 2, 50]),
        on(lhx.Mixture(GAUSSIAN, 1), [0, 1, 2, 50]),
    ),
    "Give the model smoothing=1": (
        on(lhx.HMM(GAUSSIAN, 2), lhx.sequences([[0, 1, 5], [2, 6]], [[0, 0, 1], [0, 1]])),
        on(lhx.HMM(GAUSSIAN, 2, smoothing=1), lhx.sequences([[0, 1, 5], [2, 6]], [[0, 0, 1], [0, 1]])),
    ),
    "raise alpha, or fit the model that lhx.twin returns": (
        on(lhx.conditional(lhx.GDA("tied")), (X, YES)),
        on(BLEND, (X, YES)),
        lambda: fit(*lhx.twin(lhx.GDA("tied"), fit(lhx.GDA("tied"), None, (X, YES)).params), (X, YES)),
    ),
    "no limit to a flagged estimate, add penalty=lhx.ridge(1.0)": (
        own(logistic, SEPARATED, LINE, None),
        own(logistic, SEPARATED, LINE, None, penalty=RIDGE),
    ),
    "give it a floor with lhx.interval(floor, math.inf)": (
        own(data=np.ones(N)),
        own(data=np.ones(N), constraints={"var": lhx.interval(0.5, math.inf)}),
    ),
    "hold one with lhx.fixed(), or add penalty=lhx.ridge(1.0)": (
        own(linear, (TWICE, Y), np.zeros(2), None),
        own(linear, (TWICE, Y), np.zeros(2), {"[0]": lhx.fixed()}),
        own(linear, (TWICE, Y), np.zeros(2), None, penalty=RIDGE),
    ),
    'Raise max_steps, start nearer the maximum, or use method="newton"': (
        own(max_steps=1),
        own(max_steps=50, method="newton"),
    ),
    "change its sign": (own(lambda p, x: -normal(p, x)), own()),
    "Return the term of each row, without the mean": (own(lambda p, x: normal(p, x).mean()), own()),
    "give the branch that jnp.where discards a safe input": (
        own(lambda p, x: jnp.where(x > 0, squares(jnp.sqrt(p * x), x), 0), X, 1.0, None),
        own(lambda p, x: jnp.where(x > 0, squares(jnp.sqrt(p * jnp.where(x > 0, x, 1)), x), 0), X, 1.0, None),
    ),
    # Predictions
    "Fit with smoothing above 0, such as smoothing=1": tuple(
        predicted(lhx.NaiveBayes(lhx.Bernoulli(), smoothing=count), ([0, 0, 0, 0], G4[1]), [1]) for count in (0, 1)
    ),
    'constraints={"density.rate": lhx.interval(0.01, math.inf)}': (
        rates(),
        rates(constraints={"density.rate": lhx.interval(0.01, math.inf)}),
    ),
    "Categorical(n_categories=...)": tuple(
        predicted(lhx.NaiveBayes(lhx.Categorical(count)), (G4[1], G4[1]), [2]) for count in (None, 3)
    ),
    "to pair them by position, pass np.asarray(X)": (
        predicted(LOGIT, (FRAME[["x"]], YES), FRAME[["z"]]),
        predicted(LOGIT, (FRAME[["x"]], YES), np.asarray(FRAME[["z"]])),
    ),
    "for a single row, X[None]": (
        predicted(LOGIT, (FRAME[["x", "z"]], YES), np.ones(2)),
        predicted(LOGIT, (FRAME[["x", "z"]], YES), np.ones(2)[None]),
    ),
    "Take one with result[i].params, or map over them with jax.vmap": tuple(
        then(partial(fit_batch, LOGIT, None, (X, [YES, ~YES]), over="data[1]"), question)
        for question in (
            lambda fits: LOGIT.predict(fits.params, X),
            lambda fits: LOGIT.predict(fits[0].params, X),
            lambda fits: jax.vmap(lambda params: LOGIT.predict(params, X))(fits.params),
        )
    ),
    # Data
    "give the model missing=True": (
        on(GAUSSIAN, GAP),
        on(lhx.Gaussian(missing=True), GAP),
        on(GAUSSIAN, GAP, weights=X <= 1),
    ),
    "Convert it with .toarray(), or use Bernoulli, Multinomial or Poisson": (
        on(GAUSSIAN, SPARSE),
        on(GAUSSIAN, SPARSE.toarray()),
        on(lhx.Poisson(), SPARSE),
        on(lhx.Bernoulli(), SPARSE > 0),
    ),
    'use lhx.zero_inflated("beta")': (
        on(lhx.Regression("beta"), (X, SHARES)),
        on(lhx.Regression(lhx.zero_inflated("beta")), (FRAME.z, SHARES)),
    ),
    "For several trials, use lhx.Regression": (
        on(lhx.family("binomial"), COUNT),
        on(lhx.Regression("binomial"), (X, (COUNT, 12))),
    ),
    "as an interval, with lhx.between": (
        on(WEIBULL, (X, SHARES)),
        on(WEIBULL, (X, lhx.between(SHARES, np.maximum(SHARES, 0.1)))),
    ),
    "Give the successes: the proportions times the trials": tuple(
        on(BINOMIAL, (X, (y, 12))) for y in (COUNT / 12, COUNT)
    ),
    "pass y as the tuple (successes, trials)": (on(BINOMIAL, (X, COUNT)), on(BINOMIAL, (X, (COUNT, 12)))),
    "pass status == 2": (
        lambda: lhx.censored(FRAME.time, YES + 1),
        on(WEIBULL, (X, lhx.censored(FRAME.time, YES + 1 == 2))),
    ),
    "use lhx.censored(y, entry=)": (
        lambda: lhx.truncated("weibull", low=FRAME.time / 2),
        on(WEIBULL, (X, lhx.censored(FRAME.time, entry=FRAME.time / 2))),
    ),
    "np.unique(y, return_inverse=True)[1]. If the class is really empty": (
        on(lhx.GDA(), (X, GRADE + 1)),
        on(lhx.GDA(), (X, np.unique(GRADE + 1, return_inverse=True)[1])),
    ),
    "Give the model n_classes=": tuple(
        partial(jax.jit(partial(fit, lhx.GDA(n_classes=count), None)), G4) for count in (None, 2)
    ),
    "or leave that to a formula, with lhx.fit_frame": (
        on(LOGIT, (X, np.where(YES, "a", "b"))),
        of("yes ~ x", LOGIT, FRAME.assign(yes=np.where(YES, "a", "b"))),
    ),
    "Flatten a column with np.ravel(y)": (on(LOGIT, (X, YES[:, None])), on(LOGIT, (X, np.ravel(YES[:, None])))),
    "y.loc[X.index], or pass y.to_numpy()": (
        on(LOGIT, (FRAME.x, SHUFFLED)),
        on(LOGIT, (FRAME.x, SHUFFLED.loc[FRAME.index])),
        on(LOGIT, (FRAME.x, SHUFFLED.to_numpy())),
    ),
    "With some labels, use lhx.semi_supervised": (
        on(lhx.Mixture(GAUSSIAN, 2), G4),
        on(lhx.semi_supervised(lhx.GDA()), G4),
    ),
    "Use lhx.Mixture": (
        on(lhx.semi_supervised(lhx.GDA(n_classes=2)), ([0, 2, 20, 22], [-1] * 4)),
        on(lhx.Mixture(GAUSSIAN, 2), [0, 2, 20, 22]),
    ),
    "For a single sequence x, pass lhx.sequences([x])": (
        on(lhx.HMM(GAUSSIAN, 1), X),
        on(lhx.HMM(GAUSSIAN, 1), lhx.sequences([X])),
    ),
    "Give lhx.family a function as mean=": (mean_of_a_family, partial(mean_of_a_family, mean=lambda scale: 0 * scale)),
    "Give other links to lhx.Regression": (
        lambda: lhx.family("poisson", {"mean": "identity"}),
        on(lhx.Regression("poisson", {"mean": "identity"}), (X, COUNT)),
    ),
    # Your own likelihood, and the options of a fit
    "use jax.numpy and jax.scipy instead": (
        own(lambda p, x: -np.square(x - p), X, 0.0, None),
        own(lambda p, x: -jnp.square(x - p), X, 0.0, None),
    ),
    "choose terms with jnp.where": (
        own(lambda p, x: squares(p, x[x > 0]), X, 0.0, None),
        own(lambda p, x: jnp.where(x > 0, squares(p, x), 0), X, 0.0, None),
    ),
    "write jnp.array([...]) for a vector": (
        own(linear, (X[:, None], Y), [0.0], None),
        own(linear, (X[:, None], Y), jnp.array([0.0]), None),
    ),
    "sum them with .sum(axis=-1)": (
        own(squares, TWICE, 0.0, None),
        own(lambda p, x: squares(p, x).sum(axis=-1), TWICE, 0.0, None),
    ),
    "chunk_size= lets weight 0 remove a row": (
        own(squares, GAP, 0.0, None, weights=X <= 1),
        own(squares, GAP, 0.0, None, weights=X <= 1, chunk_size=N),
    ),
    "to hold a value on a bound, use lhx.fixed()": (
        own(logistic, D8, LINE, {"slope": lhx.positive()}),
        own(logistic, D8, LINE, {"slope": lhx.fixed()}),
    ),
    "change model.init(data) with ._replace()": (
        lambda: fit(LOGIT, {"coef": 1.0}, D8),
        lambda: fit(LOGIT, LOGIT.init(D8)._replace(coef=[1.0]), D8),
    ),
    "give them with names=": (
        on(LOGIT, D8, constraints={"coef[dose]": lhx.fixed()}),
        on(LOGIT, D8, constraints={"coef[dose]": lhx.fixed()}, names={"coef": ["dose"]}),
    ),
    "leave the parameter out with lasso(strength, on=...)": tuple(
        own(logistic, D8, LINE, {"slope": lhx.interval(-9, 9)}, penalty=lhx.lasso(0.1, on=path), stderr=False)
        for path in (None, "intercept")
    ),
    'pseudocounts(1, on="prior")': tuple(
        on(lhx.GDA(), G4, penalty=lhx.pseudocounts(1, on=path)) for path in (None, "prior")
    ),
    'this model has none. Use method="auto"': tuple(on(LOGIT, D8, method=method) for method in ("closed_form", "auto")),
    'sparse or sequences. Use method="auto"': tuple(
        on(LOGIT, (SPARSE, YES), method=method) for method in (lhx.minibatch(optax.sgd(0.1), 9), "auto")
    ),
    # Batches and streams
    'name only the others, as in over="data[1]"': tuple(
        partial(fit_batch, LOGIT, None, (X, [YES, ~YES]), over=over) for over in ("data", "data[1]")
    ),
    'add "weights" to over=': tuple(
        partial(fit_batch, LOGIT, None, (X, [YES, ~YES]), weights=np.ones((2, N)), over=over)
        for over in ("data[1]", ("data[1]", "weights"))
    ),
    'use lhx.fit_batch(..., over="penalty")': (
        on(LOGIT, D8, penalty=lhx.ridge([0.1, 1])),
        partial(fit_batch, LOGIT, None, D8, penalty=lhx.ridge(jnp.array([0.1, 1.0])), over="penalty"),
    ),
    "use lhx.pad": (
        partial(fit_batch, GAUSSIAN, None, [own.tolist() for own in SETS]),
        partial(padded, lambda weights: weights),
    ),
    "Pass its second result as weights=": (partial(padded, lambda _: None), partial(padded, lambda weights: weights)),
    "pass each array as np.asarray(array)": (partial(masked, lambda data: data), partial(masked, np.asarray)),
    "Multiply your weights by its own": (
        partial(padded, lambda weights: weights * 0 + 2),
        partial(padded, lambda weights: weights * 2),
    ),
    'pick their rows with over="weights"': (
        lambda: lhx.pad([SPARSE[:20], SPARSE[20:]]),
        partial(
            fit_batch, lhx.Poisson(), None, SPARSE, weights=[np.arange(N) < 20, np.arange(N) >= 20], over="weights"
        ),
    ),
    "x.reshape(6, *x.shape[2:])": tuple(
        partial(fit_batch, GAUSSIAN, None, X.reshape(shape)) for shape in ((2, 3, 10, 1), (6, 10, 1))
    ),
    "lambda: pandas.read_csv(path, chunksize=100_000)": (with_csv(lambda read: read()), with_csv(lambda read: read)),
    "pass chunk_size=4096": tuple(
        partial(lhx.fit_stream, squares, 0.0, chunks(range(1, 11)), chunk_size=size) for size in (None, 4096)
    ),
    "only under separation: use ridge": tuple(
        partial(lhx.fit_stream, LOGIT, None, lambda: [SEPARATED], penalty=way) for way in (FIRTH, RIDGE)
    ),
    # After a fit
    "Fit with stderr=True": tuple(
        then(on(LOGIT, D8, stderr=wanted), lambda result: lhx.wald_test(result, "coef").pvalue)
        for wanted in (False, True)
    ),
    "Pass sandwich the same ones as the fit, weights= included": (
        after(lhx.sandwich, LM, (X, Y), fitted=COUNTS),
        after(lhx.sandwich, LM, (X, Y), fitted=COUNTS, **COUNTS),
    ),
    "Give it to sandwich as penalty=": tuple(
        after(lhx.sandwich, LOGIT, D8, fitted={"penalty": lambda p: p.coef[0] ** 2}, penalty=given)
        for given in (None, lambda p: p.coef[0] ** 2)
    ),
    'if each is one draw, call lhx.sandwich with weight_kind="sampling"': tuple(
        after(lhx.sandwich, LM, (X, Y), fitted=COUNTS, lags=2, weight_kind=kind, **COUNTS)
        for kind in ("auto", "sampling")
    ),
    'if each row is one draw, pass weight_kind="sampling"': tuple(
        after(lhx.bootstrap, LM, (X, Y), KEY, 3, fitted=FRACTIONS, weight_kind=kind, **FRACTIONS)
        for kind in ("frequency", "sampling")
    ),
    'Use "sampling", which also takes each row as one draw': tuple(
        after(lhx.sandwich, POISSON, (X, COUNT), fitted=COUNTS, weight_kind=kind, **COUNTS)
        for kind in ("precision", "sampling")
    ),
    "use lhx.wald_test, conf_int() or lhx.bootstrap": (
        after(lhx.profile, BLEND, (X, YES), "mean[0,0]"),
        after(lambda _, result, __: (lhx.wald_test(result, "mean"), result.conf_int()), BLEND, (X, YES)),
        after(lhx.bootstrap, BLEND, (X, YES), KEY, 2),
    ),
    "Use lhx.bootstrap, or fit with ridge": (
        after(lhx.profile, LM, (X, Y), "coef", fitted={"penalty": lhx.lasso(1.0), "stderr": False}),
        after(lhx.bootstrap, LM, (X, Y), KEY, 2, fitted={"penalty": lhx.lasso(1.0), "stderr": False}),
        after(lhx.profile, LM, (X, Y), "coef", fitted={"penalty": RIDGE}),
    ),
    'Fit with constraints such as {"coef[x]": lhx.fixed()}': (
        after(lhx.score_test, LOGIT, (FRAME[["x"]], YES)),
        after(lhx.score_test, LOGIT, (FRAME[["x"]], YES), fitted={"constraints": {"coef[x]": lhx.fixed()}}),
    ),
    "to test another value, pass a function of the parameters": (
        then(PLAIN, lambda fitted: lhx.wald_test(fitted, "dispersion")),
        then(PLAIN, lambda fitted: lhx.wald_test(fitted, lambda p: p.dispersion - 1)),
    ),
    "Pass the smaller model first": (ratio(PLAIN, of("y ~ 1")), ratio(of("y ~ 1"), PLAIN)),
    "Pass both as fit_frame returned them": (
        ratio(then(of("y ~ 1"), lambda fitted: fitted.result), errors(PLAIN, "pearson")),
        ratio(of("y ~ 1"), errors(PLAIN, "pearson")),
    ),
    "Use lhx.wald_test or drop1()": (
        ratio(of("y ~ 1"), errors(PLAIN, "HC1")),
        then(errors(PLAIN, "HC1"), lambda fitted: (lhx.wald_test(fitted, "coef"), fitted.drop1().pvalue.to_numpy())),
    ),
    "Use its Wald limits or a bootstrap": (
        then(errors(PLAIN, "HC1"), lambda fitted: fitted.profile("coef")),
        then(errors(PLAIN, "HC1"), lambda fitted: fitted.bootstrap(KEY, 2)),
    ),
    'With clusters use "HC1", or bootstrap them': (
        errors(PLAIN, "HC3", clusters="g"),
        errors(PLAIN, "HC1", clusters="g"),
        then(PLAIN, lambda fitted: fitted.bootstrap(KEY, 2, "g")),
    ),
    "With clusters or lags, leave the kind out": (errors(PLAIN, "pearson", lags=2), errors(PLAIN, None, lags=2)),
    'the errors are NaN. Use "HC1"': tuple(
        errors(of("y ~ I(x == z)", frame=FRAME.assign(z=X[0])), kind) for kind in ("HC3", "HC1")
    ),
    'For this model, use "HC1"': (errors(ORDINAL, "pearson"), errors(ORDINAL, "HC1"), errors(MIXED, "HC1")),
    'no Pearson residuals. Use "HC1"': (errors(CENSORED, "pearson"), errors(CENSORED, "HC1")),
    'A censored row has no value, so no response residual. Use residuals("quantile")': tuple(
        then(CENSORED, lambda fitted, kind=kind: fitted.residuals(kind)) for kind in ("response", "quantile")
    ),
    'Ordered classes have no mean, so no response residual. Use residuals("quantile")': tuple(
        then(ORDINAL, lambda fitted, kind=kind: fitted.residuals(kind)) for kind in ("response", "quantile")
    ),
    "use distribution().logpdf(labels)": (
        then(of("grade ~ x", lhx.Softmax()), lambda fitted: fitted.residuals()),
        then(of("grade ~ x", lhx.Softmax()), lambda fitted: fitted.distribution().logpdf(FRAME.grade)),
    ),
    "np.array(q)[:, None]": tuple(
        then(PLAIN, lambda fitted, q=q: fitted.distribution().quantile(q))
        for q in ([0.1, 0.9], np.array([0.1, 0.9])[:, None])
    ),
    "Leave out exponentiate, or see effects()": (
        then(PLAIN, lambda fitted: fitted.to_frame(exponentiate=True)),
        then(PLAIN, lambda fitted: fitted.effects().estimate),
    ),
    "add the bins to the frame as a column of categories": (
        then(of("y ~ pd.cut(x, [-9, 0, 9])"), lambda fitted: fitted.effects()),
        then(of("y ~ band", frame=FRAME.assign(band=pd.cut(X, [-9, 0, 9]))), lambda fitted: fitted.effects().estimate),
    ),
    "Fit without a penalty, or use lhx.wald_test": (
        then(of("y ~ x", penalty=RIDGE), lambda fitted: fitted.drop1()),
        then(of("y ~ x", penalty=RIDGE), lambda fitted: lhx.wald_test(fitted, "coef")),
    ),
    "Make them one vector with an entry for each column": (
        then(
            of("y ~ x", lambda p, data: linear(p["b"], data), params={"b": np.zeros(2)}), lambda fitted: fitted.drop1()
        ),
        then(of("y ~ x", linear, params=np.zeros(2)), lambda fitted: fitted.drop1().pvalue),
    ),
    "axes must be a pair, as from plt.subplots(1, 2)": tuple(
        then(
            PLAIN,
            lambda fitted, count=count: len(fitted.plot_residuals(axes=plt.figure().subplots(1, count))[1].collections),
        )
        for count in (3, 2)
    ),
    "lhx.load(path, frame=frame)": (
        lambda: reloaded(PLAIN).residuals(),
        lambda: reloaded(PLAIN, frame=FRAME).residuals(),
    ),
    "weights that were no column of it as weights=": (
        partial(reloaded, of("y ~ x", **COUNTS), frame=FRAME),
        partial(reloaded, of("y ~ x", **COUNTS), frame=FRAME, **COUNTS),
    ),
    "Load it with like=": tuple(
        lambda like=like: reloaded(lambda: fit_frame(LM, "y ~ halve(x)", FRAME), like=like).predict(FRAME)
        for like in (None, {"halve": halve})
    ),
    # Formulas
    'write cr(x, df=4, constraints="center")': (of("y ~ ns(x, df=4)"), of('y ~ cr(x, df=4, constraints="center")')),
    'put the successes left of the tilde, and add trials="column"': (
        of("cbind(count, n - count) ~ x", BINOMIAL),
        of("count ~ x", BINOMIAL, trials="n"),
    ),
    'give fit_frame trials="column". Use lhx.Softmax()': (
        of("grade ~ x", BINOMIAL),
        of("grade ~ x", BINOMIAL, trials="n"),
        of("grade ~ x", lhx.Softmax()),
    ),
    'Write censored(time, observed), with lhx.Cox() or lhx.Regression("weibull")': (
        of("Surv(time, yes) ~ x"),
        CENSORED,
    ),
    'A censored response needs lhx.Cox() or lhx.Regression, as in lhx.Regression("weibull")': (
        of("censored(time, yes) ~ x"),
        CENSORED,
    ),
    'trials= needs lhx.GLM("binomial"), or a Regression on that family': tuple(
        of("count ~ x", model, trials="n") for model in (LOGIT, BINOMIAL, lhx.Regression("binomial"))
    ),
    "Only lhx.Regression takes a formula for each": tuple(
        of(["y ~ x", "sd ~ x"], model) for model in (LM, lhx.Regression("gaussian"))
    ),
    "Pass lhx.sequences(list_of_frames) to lhx.fit": (
        of("~ x", lhx.HMM(GAUSSIAN, 1)),
        on(lhx.HMM(GAUSSIAN, 1), lhx.sequences([FRAME[["x"]]] * 2)),
    ),
    'pass missing="drop"': tuple(of("y ~ x", frame=FRAME.assign(x=GAP), missing=way) for way in ("raise", "drop")),
    "x.groupby(group).shift()": tuple(
        of(f"y ~ {term}", by="yes", missing="drop") for term in ("x.shift()", "x.groupby(yes).shift()")
    ),
    "Use center(), scale() or fixed numbers in it": tuple(
        then(of(f"y ~ {term}"), lambda fitted: fitted.predict(FRAME[:3]))
        for term in ("I(x - x.mean())", "center(x)", "scale(x)")
    ),
    'lower_bound= and upper_bound=, or extrapolation="extend" or "clip"': tuple(
        then(of(f"y ~ bs(x, df=4{more})"), lambda fitted: fitted.predict(FRAME.assign(x=4.0)))
        for more in ("", ", lower_bound=-5, upper_bound=5", ', extrapolation="extend"', ', extrapolation="clip"')
    ),
    "For its power, write I(x**2)": (of("y ~ x**2"), of("y ~ I(x**2)")),
    "For a power, write **": (of("y ~ I(x^2)"), of("y ~ I(x**2)")),
    "Multiply inside its brackets": (of("y ~ offset(x):z"), of("y ~ offset(x * z)")),
    "use C() in a formula": tuple(
        of(f"y ~ {term}", frame=FRAME.assign(h=FRAME.h.astype(str))) for term in ("h", "C(h)")
    ),
    "list both in C(..., levels=[...])": tuple(
        of(f"y ~ {term}", frame=FRAME.assign(h=np.where(YES, "a", "A"))) for term in ("h", 'C(h, levels=["a", "A"])')
    ),
    # Random effects
    'Write it as a term, as in "+ C(year)"': (of("y ~ x + (1 | g) | h"), of("y ~ x + (1 | g) + C(h)")),
    "Leave out reml= for maximum likelihood": (
        of("count ~ x + (1 | g)", POISSON, reml=True),
        of("count ~ x + (1 | g)", POISSON),
    ),
    "Use nodes=1": (of("y ~ x + (1 | g) + (1 | h)", nodes=5), CROSSED),
    "not for a model with random effects. Use lhx.ridge": tuple(
        of("yes ~ x + (1 | g)", LOGIT, penalty=way) for way in (FIRTH, RIDGE)
    ),
    "Fit both without reml=, or use drop1(), which does": (
        ratio(of("y ~ (1 | g)", reml=True), REML),
        ratio(of("y ~ (1 | g)"), MIXED),
        then(REML, lambda fitted: fitted.drop1().pvalue),
    ),
    "Use profile(), or refit what simulate() draws": (
        errors(CROSSED, "HC1"),
        then(CROSSED, lambda fitted: fitted.profile("coef[x]")),
        then(CROSSED, lambda fitted: CROSSED.func(*CROSSED.args[:2], FRAME.assign(y=fitted.simulate(KEY)))),
    ),
    'not by row. Use "HC0" or "HC1"': tuple(errors(MIXED, kind) for kind in ("HC3", "HC0", "HC1")),
    "lhx.influence has theirs": (
        then(MIXED, lambda fitted: fitted.leverage()),
        then(MIXED, lambda fitted: lhx.influence(fitted.model, fitted.result, fitted.data(FRAME)[0])),
    ),
    "pass random=False to set the random effects to 0": tuple(
        then(MIXED, lambda fitted, random=random: fitted.predict(FRAME.assign(g=99), random=random))
        for random in (True, False)
    ),
    "Put that column first in its random term, or use bootstrap()": (
        then(SLOPES, lambda fitted: fitted.profile(fitted.to_frame().name.iloc[-1])),
        then(
            of("y ~ x + (0 + x + one | g)", frame=SLOPES.args[2].assign(one=1.0)),
            lambda fitted: fitted.profile(fitted.to_frame().name.iloc[-3]),
        ),
        then(SLOPES, lambda fitted: fitted.bootstrap(KEY, 2).params),
    ),
    "Get them with fitted.data(frame)": (
        then(MIXED, lambda fitted: fit(fitted.model, None, (X, Y))),
        then(MIXED, lambda fitted: fit(fitted.model, None, fitted.data(FRAME)[0])),
    ),
}


@pytest.mark.parametrize("words", ADVICE)
def test_the_advice_is_given_and_works(words):
    mistake, *remedies = ADVICE[words]
    assert words in heard(mistake)[1]
    for remedy in remedies:
        result, said = heard(remedy)
        assert not said
        result = getattr(result, "result", result)
        if isinstance(result, lhx.Fit):
            assert result.converged.all()
            result = result.params, result.cov is not None and np.where(flat(result.flagged), 0, flat(result.stderr))
        assert np.isfinite(flat(result)).all()


def test_separation_and_firth_are_not_put_to_a_likelihood_that_may_have_no_classes():
    said = heard(own(data=np.ones(N)))[1]
    assert "UNBOUNDED" in said and "separat" not in said and "firth" not in said


@pytest.mark.parametrize("separated", [on(lhx.Ordinal(), APART), of("I(x > 0) ~ x + (1 | g)", LOGIT)])
def test_firth_is_not_put_to_a_model_that_it_does_not_mend(separated):
    said = heard(separated)[1]
    assert "separated" in said and "firth" not in said
