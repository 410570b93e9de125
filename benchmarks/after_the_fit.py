"""What follows a formula's fit: whether its intervals cover, and what its first calls cost."""

import json
import subprocess
import sys
import time
import tracemalloc

import jax
import numpy as np
import pandas as pd

import likelihax as lhx
from benchmarks.timing import check

N_SETS, N_ROWS, PROCESSES = 10_000, 200, 5
NEW = pd.DataFrame({"x": [0.7], "arm": ["b"]})


def eta(x, arm):
    return 0.2 + 0.5 * x - 0.2 * x**2 + 0.4 * (arm == "b")


# For each: the model, the mean from η, and a draw from the mean.
FAMILIES = {
    "Gaussian, with Pearson errors": (lhx.GLM("gaussian"), lambda eta: eta, lambda rng, mean: rng.normal(mean)),
    "binomial": (lhx.Logistic(), lambda eta: 1 / (1 + np.exp(-eta)), lambda rng, mean: rng.binomial(1, mean)),
    "Poisson": (lhx.GLM("poisson"), np.exp, lambda rng, mean: rng.poisson(mean)),
    "Weibull": (
        lhx.Regression("weibull"),
        np.exp,
        lambda rng, mean: mean * rng.weibull(2, mean.shape) * 2 / np.pi**0.5,
    ),
}


def _coverages(n_rows):
    rng = np.random.default_rng(0)
    x, arm = rng.normal(size=n_rows), rng.choice(["a", "b"], n_rows)
    frame = pd.DataFrame(
        {"set": np.repeat(range(N_SETS), n_rows), "x": np.tile(x, N_SETS), "arm": np.tile(arm, N_SETS)}
    )
    new = NEW.merge(pd.DataFrame({"set": range(N_SETS)}), how="cross")
    for name, (model, mean, draw) in FAMILIES.items():
        frame["y"] = draw(rng, mean(eta(frame.x, frame.arm).to_numpy()))
        fitted = lhx.fit_frame(model, "y ~ x + I(x**2) + arm", frame, by="set", progress=False)
        fitted = fitted.with_errors("pearson") if "Pearson" in name else fitted
        effects, there = fitted.effects(), mean(eta(new.x, new.arm).to_numpy())
        slope = np.mean(mean(eta(x + 1e-5, arm)) - mean(eta(x - 1e-5, arm))) / 2e-5
        intervals = {
            "a mean": (fitted.predictions(new), there),
            "a slope": (effects[effects.term == "x"], slope),
            "a contrast": (effects[effects.term == "arm"], np.mean(mean(eta(x, "b")) - mean(eta(x, "a")))),
        }
        if name not in ("binomial", "Poisson"):  # An interval of whole numbers covers more than it is asked to.
            intervals["a new observation"] = fitted.predictions(new, "observation"), draw(rng, there)
        for what, (table, truth) in intervals.items():
            yield f"{name}, {what}", 100 * np.mean((table.low <= truth) & (truth <= table.high))


def coverage():
    """How often 95% intervals cover, on 10,000 data sets of 500 rows and of 200, each family as one fit with by="""
    met = True
    for (name, large), (_, small) in zip(list(_coverages(500)), list(_coverages(200)), strict=True):
        met &= check(f"{name}: {large:.1f}% ({small:.1f}% on 200 rows), off by", abs(large - 95), at_most=1)
    return met


CALLS = {
    "with_errors, pearson": lambda fitted: fitted.with_errors("pearson"),
    "with_errors, HC3": lambda fitted: fitted.with_errors("HC3"),
    "with_errors, clustered": lambda fitted: fitted.with_errors("HC1", clusters="firm"),
    "predictions": lambda fitted: fitted.predictions(),
    "predictions of observations": lambda fitted: fitted.predictions(of="observation"),
    "distribution and sample": lambda fitted: fitted.distribution().sample(0),
    "effects": lambda fitted: fitted.effects(),
    "drop1": lambda fitted: fitted.drop1(),
    "residuals": lambda fitted: fitted.residuals(),
    "leverage": lambda fitted: fitted.leverage(),
    "wald_test": lambda fitted: lhx.wald_test(fitted, fitted.result.names[:2]),
    "delta": lambda fitted: lhx.delta(fitted, lambda params: 2 * jax.tree.leaves(params)[0]),
    "profile": lambda fitted: fitted.profile(fitted.result.names[0]),
    "bootstrap": lambda fitted: fitted.bootstrap(0),
    "plot_residuals": lambda fitted: fitted.plot_residuals(),
    "plot_effect": lambda fitted: fitted.plot_effect("x"),
}
FITS = {"Poisson": ("Poisson", 1), "Weibull": ("Weibull", 1), "Poisson in 500 groups": ("Poisson", 500)}


def _frame(family, n_sets, n_rows=N_ROWS):
    rng, (_, mean, draw), size = np.random.default_rng(0), FAMILIES[family], n_sets * n_rows
    frame = pd.DataFrame(
        {"x": rng.normal(size=size), "arm": rng.choice(["a", "b"], size), "set": np.arange(size) % n_sets}
    )
    return frame.assign(y=draw(rng, mean(eta(frame.x, frame.arm).to_numpy())), firm=rng.integers(20, size=size))


def _fit(family, frame):
    by = "set" if frame.set.any() else None
    return lhx.fit_frame(FAMILIES[family][0], "y ~ x + I(x**2) + arm", frame, by=by)


def first_questions():
    """The first call of each, over the first fit of a formula on 200 rows, in new processes"""
    met = True
    for name in FITS:
        command = [sys.executable, "-m", __spec__.name, name]
        runs = [subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout for _ in range(PROCESSES)]
        seconds = pd.DataFrame(map(json.loads, runs)).median()
        print(f"  {name}: the fit takes {seconds['fit']:.2f} s")
        for call, own in seconds.drop("fit").items():
            met &= check(f"  {call}", own / seconds["fit"], at_most=1)
    return met


def memory_of_questions():
    """The peak memory of each on 400,000 rows, over that on 40,000"""
    peaks = {}
    for n_rows in (40_000, 400_000):
        fitted = _fit("Poisson", _frame("Poisson", 1, n_rows))
        for name in (name for name in CALLS if name not in ("bootstrap", "wald_test", "delta") and "plot" not in name):
            CALLS[name](fitted)
            tracemalloc.start()
            CALLS[name](fitted)
            peaks.setdefault(name, []).append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    return all(
        [check(f"{name}, {tall / 1e6:.0f} MB", tall / short, at_most=11) for name, (short, tall) in peaks.items()]
    )


if __name__ == "__main__":
    import matplotlib.pyplot as plt

    jax.devices()
    plt.switch_backend("agg")
    family, n_sets = FITS[sys.argv[1]]
    frame, started = _frame(family, n_sets), time.perf_counter()
    fitted = _fit(family, frame)
    times = {"fit": time.perf_counter() - started}
    for name, call in CALLS.items():
        if n_sets == 1 or name not in ("bootstrap", "plot_effect"):
            started = time.perf_counter()
            call(fitted)
            times[name] = time.perf_counter() - started
    print(json.dumps(times))
