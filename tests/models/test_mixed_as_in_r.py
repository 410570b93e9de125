"""Mixed models against lme4 and glmmTMB, on public data."""

import re

import numpy as np
import pytest

import likelihax as lhx
from tests.cases import close, reference, status

LINEAR = [
    f"lmm_{name}_{how}"
    for name in ["intercept", "slope", "nested", "crossed", "singular", "unbalanced"]
    for how in ("ml", "reml")
]
HERDS = "incidence ~ period + (1 | herd)"
OTHERS = {
    "glmm_binomial": (lhx.GLM("binomial"), HERDS, {"trials": "size"}),
    "glmm_binomial_probit": (lhx.GLM("binomial", "probit"), HERDS, {"trials": "size"}),
    "glmm_binomial_agq25": (lhx.GLM("binomial"), HERDS, {"trials": "size", "nodes": 25}),
    "glmm_binomial_crossed": (lhx.Logistic(), None, {}),
    "glmm_poisson": (lhx.GLM("poisson"), None, {}),
    "glmm_poisson_nested": (lhx.Regression("poisson"), None, {}),
    "glmm_negbin": (lhx.GLM("negative_binomial"), None, {}),
    "glmm_zero_inflated": (
        lhx.Regression(lhx.zero_inflated("poisson")),
        ["count ~ spp + mined + (1 | site)", "zero ~ mined"],
        {},
    ),
    "insteval_ml": (lhx.GLM("gaussian"), "y ~ C(service) + (1 | s) + (1 | d)", {}),
}


def rs_name(name):
    name = re.sub(r"\[T\.([\w-]+)\]", r"\1", name.removeprefix("mean.")).replace("C(service)", "service")
    return name.replace("coef[", "").removesuffix("]").replace("intercept", "(Intercept)")


def assert_agrees(fitted, case, frame):
    assert status(fitted.result) == ("AT_BOUND" if case.get("singular") else "CONVERGED")
    assert (fitted.result.n_free, fitted.result.n_obs) == (case["df"], case["n"])
    close(fitted.result.loglik, case["logLik"], 1e-5 if case["n"] < 1e4 else 5e-5)  # R's is stored to ten digits.
    table = fitted.with_errors("observed").to_frame().set_index("name").rename(index=rs_name)

    def check(name, estimate, stderr):
        close(table.estimate[name], estimate, 1e-3 * stderr)
        close(table.stderr[name], stderr, 0, 1e-3)

    for prefix, estimates, errors in (("", "coef", "se"), ("zero.", "zi_coef", "zi_se")):
        for name, estimate in case.get(estimates, {}).items():
            check(prefix + name, estimate, case[errors][name])
    if "theta" in case:
        check("dispersion", 1 / case["theta"], case["disp_se"]["(Intercept)"] / case["theta"])
    modes = fitted.random_effects().astype({"level": str}).set_index(["group", "level", "term"])
    for theirs, random in case["random"].items():
        group, sd = ":".join(theirs.split(":")[::-1]), np.array(list(random["sd"].values()))
        cor = np.where(np.eye(len(sd)), 1, next(iter(random.get("cor", {"": 0}).values())))
        close(fitted.random_cov[group], cor * sd * sd[:, None], 0, 2e-5)
        assert f"{random['n_levels']:,} levels of {group}" in fitted.summary()
        if "log_sd_se" in random:
            check(f"random[sd(Intercept | {group})", sd[0], sd[0] * random["log_sd_se"])
        for column, key in (("estimate", "modes"), ("stderr", "conditional_sd")):
            for level, values in random.get(key, {}).items():
                ours = [modes[column][group, ":".join(level.split(":")[::-1]), own.strip("()")] for own in values]
                close(ours, list(values.values()), 1e-5 * sd.max(), 1e-5)
    if "fitted" in case:
        ours = fitted.predict_proba(frame)[:, 1] if fitted.classes is not None else fitted.predict(frame)
        close(ours[:5], case["fitted"], 0, 1e-5)


@pytest.mark.parametrize("way", [lhx.GLM, lhx.Regression])
@pytest.mark.parametrize("name", LINEAR)
def test_linear_mixed_models(name, way, data_folder):
    case, frame = reference(data_folder, name)
    fitted = lhx.fit_frame(way("gaussian"), case["formula"], frame, reml=case["REML"])
    assert_agrees(fitted, case, frame)
    close(fitted.predictions(frame[:1], parameter="sd").estimate, case["sigma"], 0, 1e-6)


@pytest.mark.parametrize("name", OTHERS)
def test_the_others(name, data_folder):
    (model, formula, options), (case, frame) = OTHERS[name], reference(data_folder, name)
    assert_agrees(lhx.fit_frame(model, formula or case["formula"], frame, **options), case, frame)
