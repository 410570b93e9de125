"""Hard fits, and what was made of each by the release that came before its record.

`python -m tests.engine.corpus` writes corpus.json. Run it only to add a case, and leave the other entries as they are.
"""

import json
import os
import pathlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from jax.scipy.special import gammaln
from jax.scipy.stats import multivariate_normal, norm

import likelihax as lhx
from benchmarks import nist, separation
from tests.cases import D8, G4, LINE, P6, SEPARATED, coin, flat, logistic, logistic_data, normal, poisson, quietly

RECORD = pathlib.Path(__file__).with_suffix(".json")
VARIANCE, POSITIVE = {"constraints": {"var": lhx.positive()}}, {"constraints": lhx.positive()}
TWICE = np.column_stack([D8[0], D8[0]]), D8[1]
UNDERDISPERSED = np.array([2.0, 3, 2, 3, 2, 3])
RNG = np.random.default_rng(0)
TWO_PEAKS = np.append(RNG.normal(size=60), RNG.normal(5, size=40))
SPIKE = np.append(RNG.normal(size=30), [6.0] * 4)
RUNS = np.repeat([0.0, 4, 0, 4, 0], 20) + RNG.normal(size=100)


def in_its_size(p, y):
    mean, size = p["mean"], p["size"]
    binomial = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
    return binomial - size * jnp.log1p(mean / size) - y * jnp.log1p(size / mean)


def two_normals(p, x):
    return jax.nn.logsumexp(jnp.log(p["share"]) + norm.logpdf(x[:, None], p["mean"], p["sd"]), axis=1)


def mixture_by_hand(x, means):
    start = {"share": np.ones(2) / 2, "mean": np.array(means), "sd": np.ones(2)}
    return two_normals, start, x, {"constraints": {"share": lhx.simplex(), "sd": lhx.positive()}}


def die(prob, face):
    return jnp.log(prob[face])


def random_effects(cov, x):
    return multivariate_normal.logpdf(x, jnp.zeros(2), cov + jnp.eye(2))


def product_of_two(p, x):
    return normal({"mean": p["a"] * p["b"], "var": p["var"]}, x)


def rosenbrock(p, _):
    return -((1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2)


# Each is (loglik, start, data, options).
CASES = {
    "separated": (lhx.Logistic(), None, SEPARATED, {}),
    "separated by hand": (logistic, LINE, SEPARATED, {}),
    "separated, lbfgs": (logistic, LINE, SEPARATED, {"method": "lbfgs"}),
    "separated, adam": (logistic, LINE, SEPARATED, {"method": optax.adam(0.1)}),
    "separated, firth": (lhx.Logistic(), None, SEPARATED, {"penalty": lhx.firth()}),
    "separated, lasso": (lhx.Logistic(), None, SEPARATED, {"penalty": lhx.lasso(0.1)}),
    "separated classes of three": (lhx.Softmax(), None, (np.arange(9.0), [0, 1, 0, 1, 0, 1, 2, 2, 2]), {}),
    "no events": (poisson, LINE, ([0.0, 0, 1, 1], [2.0, 3, 0, 0]), {}),
    "huge counts": (poisson, LINE, ([0.0, 0, 1000, 1000], [1e6, 3e6, 2e7, 4e7]), {}),
    "out of steps": (poisson, LINE, ([0.0, 1, 2, 3], P6[1][:4]), {"max_steps": 1}),
    "a column twice": (lhx.Logistic(), None, TWICE, {}),
    "a column twice by hand": (logistic, {"intercept": 0.0, "slope": np.array([1.0, -2])}, TWICE, {}),
    "a calendar year": (logistic, LINE, (SEPARATED[0] + 2000, D8[1][1:]), {}),
    "a product of two": (product_of_two, {"a": 1.0, "b": 2.0, "var": 1.0}, G4[0], VARIANCE),
    "underdispersed": (lhx.GLM("negative_binomial"), None, (np.zeros((6, 0)), UNDERDISPERSED), {}),
    "underdispersed in its size": (in_its_size, {"mean": 1.0, "size": 1.0}, UNDERDISPERSED, POSITIVE),
    "a start near a bound": (normal, {"mean": 0.0, "var": 1e-12}, G4[0], VARIANCE),
    "a collapsing variance": (normal, {"mean": 1.0, "var": 1.0}, np.full(4, 2.0), VARIANCE),
    "a collapse at zero": (normal, {"mean": 1.0, "var": 1.0}, np.zeros(4), VARIANCE),
    "a floor": (normal, {"mean": 1, "var": 1}, np.full(4, 2.0), {"constraints": {"var": lhx.interval(0.01, np.inf)}}),
    "no heads": (coin, 0.5, np.zeros(3), {"constraints": lhx.interval(0, 1)}),
    "an unseen face": (die, np.array([0.6, 0.2, 0.2]), np.array([1, 1, 2]), {"constraints": lhx.simplex()}),
    "a tie in an order": (lambda p, y: -((y - p) ** 2), np.arange(3.0), [1.0, 4, 2], {"constraints": lhx.ordered()}),
    "a singular covariance": (
        random_effects,
        np.eye(2),
        np.array([[3.0, 3], [-3, -3], [0.5, -0.5], [-0.5, 0.5]]),
        {"constraints": lhx.positive_definite()},
    ),
    "a mixture by hand": mixture_by_hand(TWO_PEAKS, [1.0, 3]),
    "a collapsing component by hand": mixture_by_hand(SPIKE, [0.0, 5]),
    "a mixture": (lhx.Mixture(lhx.Gaussian(), 2), None, TWO_PEAKS, {}),
    "a collapsing component": (lhx.Mixture(lhx.Gaussian(), 2), None, np.resize(SPIKE, 100), {}),
    "a spare component": (lhx.Mixture(lhx.Poisson(), 2), None, UNDERDISPERSED, {}),
    "a hidden chain": (lhx.HMM(lhx.Gaussian(), 2), None, lhx.sequences([RUNS]), {}),
    "a class of one row": (lhx.GDA(), None, (G4[0], [0, 0, 0, 1]), {}),
    "a count of zero": (lhx.NaiveBayes(lhx.Bernoulli(), smoothing=0), None, SEPARATED, {}),
    "a saddle": (lambda p, _: -((p[0] ** 2 - 1) ** 2) - p[1] ** 2, np.array([1e-9, 0.5]), None, {}),
    "a kink": (lambda p, x: -jnp.abs(x - p), -1.0, np.array([0.3]), {}),
    "a valley": (rosenbrock, np.array([-1.2, 1]), None, {}),
    "a valley, bfgs": (rosenbrock, np.array([-1.2, 1]), None, {"method": "bfgs"}),
    "wide, under ridge": (lhx.Logistic(), None, logistic_data(2, 40, 301), {"penalty": lhx.ridge(2.0)}),
    "wide and separated": (lhx.Logistic(), None, logistic_data(2, 40, 301), {}),
}
# Small sets in wild units, about half of them separated. They are padded to one shape, so that they share a program.
(_X, _Y), _WEIGHTS = lhx.pad(separation.draw_sets(30, seed=3)[1])
for _number, _weights in enumerate(_WEIGHTS):
    _data, _start = (_X[_number], _Y[_number]), {"coef": np.zeros(4), "intercept": 0.0}
    CASES[f"small set {_number}"] = lhx.Logistic(), None, _data, {"weights": _weights}
    CASES[f"small set {_number} by hand"] = separation.by_hand, _start, _data, {"weights": _weights}

_GROUP, _DOSE = np.arange(60) // 6, np.tile(np.arange(6.0) - 2.5, 10)
_NOISE, _LEVELS = RNG.normal(size=60), RNG.normal(size=10)[_GROUP]
_WITHIN = _NOISE - (np.bincount(_GROUP, _NOISE) / 6)[_GROUP]
ROWS = pd.DataFrame(
    {
        "g": _GROUP,
        "copy": _GROUP,
        "x": _DOSE,
        "arm": np.where(_GROUP < 5, "a", "b"),
        "even": _DOSE + _WITHIN,
        "grouped": _DOSE + _NOISE + 2 * _LEVELS,
        "sloped": _LEVELS * (3 + _DOSE) + _WITHIN / 2,
        "tight": np.resize(UNDERDISPERSED, 60),
        "count": RNG.poisson(np.exp(1 + _LEVELS)),
        "time": RNG.weibull(2, 60),
        "flat": RNG.random(60),
    }
)
_FIRM = np.arange(930) // 3
FIRMS = pd.DataFrame({"firm": _FIRM, "x": RNG.normal(size=930), "size": _FIRM % 7, "y": 1 + RNG.poisson(3, 930)})
_LINE, _COUNTS = lhx.GLM("gaussian"), lhx.GLM("poisson")
# Each is (model, formula, frame).
CASES |= {
    "a spread with columns": (lhx.Regression("gaussian"), ["grouped ~ x", "sd ~ x"], ROWS),
    "no extra zeros": (lhx.Regression(lhx.zero_inflated("poisson")), "tight ~ x", ROWS),
    "no overdispersion": (lhx.Regression("negative_binomial"), "tight ~ x", ROWS),
    "light tails": (lhx.Regression("student_t"), "flat ~ x", ROWS),
    "an arm that is all censored": (lhx.Regression("weibull"), "censored(time, g < 5) ~ arm", ROWS),
    "a random intercept": (_LINE, "grouped ~ x + (1 | g)", ROWS),
    "a random intercept of counts": (_COUNTS, "count ~ x + (1 | g)", ROWS),
    "a deviation of zero": (_LINE, "even ~ x + (1 | g)", ROWS),
    "a correlation of one": (_LINE, "sloped ~ x + (x | g)", ROWS),
    "a random term twice": (_LINE, "grouped ~ x + (1 | g) + (1 | copy)", ROWS),
    "a wide factor": (_COUNTS, "y ~ x + C(firm)", FIRMS),
    "a wide factor with a level of zeros": (_COUNTS, "I(y * (firm != 3)) ~ x + C(firm)", FIRMS),
    "a wide factor that holds a column": (_COUNTS, "y ~ x + size + C(firm)", FIRMS),
}


def nist_cases(data_folder):
    problems = nist.load(data_folder, "nonlinear")
    return {
        f"NIST {name} {start}": (problem.loglik, problem.start(problem.entry[start]), problem.y, VARIANCE)
        for name, problem in problems.items()
        for start in ("start1", "start2")
    }


def describe(case):
    # The record is of the engine's own errors, and a formula's adjusted ones would take a second fit.
    with quietly(), mock.patch("likelihax.frames.fit_frame.with_default_errors", lambda fitted: fitted):
        result = lhx.fit_frame(*case).result if len(case) == 3 else lhx.fit(*case[:3], **case[3])
    return {
        "status": lhx.Status(int(result.status)).name,
        "flagged": np.flatnonzero(flat(result.flagged)).tolist(),
        "loglik": float(result.loglik),
        "estimates": [float(f"{value:.10g}") for value in flat(result.params)[:12]],
        "stderr": [float(f"{value:.6g}") for value in flat(result.stderr)[:12]],
    }


if __name__ == "__main__":
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    for name, case in (CASES | nist_cases(os.environ["LIKELIHAX_DATA"])).items():
        record[name] = record.get(name) or describe(case)
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in record.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
