"""Cox's model: against R's survival, and against the partial likelihood with its risk sets written out."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.optimize
import scipy.stats

import likelihax as lhx
from likelihax.models.survival.efron import efron_means
from likelihax.support.execution.control import on_host
from tests.cases import close, quietly

FORMULA = "censored(time, died, entry=start) ~ x + arm + strata(site)"


def trial(n=120, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {"x": rng.normal(50, 10, n), "arm": rng.choice(list("abc"), n), "site": rng.choice(["n", "s"], n)}
    )
    time = np.ceil(rng.exponential(6 * np.exp(-0.05 * (frame.x - 50) - 0.5 * (frame.arm == "b"))))
    start = np.floor(time * rng.random(n) * (rng.random(n) < 0.4))
    return frame.assign(time=time, start=start, died=rng.random(n) < 0.7, w=rng.integers(1, 9, n), g=np.arange(n) % 3)


FRAME = trial()


def arrays(frame):
    x = np.column_stack([frame.x, frame.arm == "b", frame.arm == "c"])
    return x, (
        lhx.censored(frame.time.to_numpy(), frame.died.to_numpy(), entry=frame.start.to_numpy()),
        frame.site.tolist(),
    )


def written_out(frame, ties, weights):
    """As R has it: a term for each tied event, with their mean weight."""
    x, (time, start, died, site) = (
        arrays(frame)[0],
        (frame[name].to_numpy() for name in ("time", "start", "died", "site")),
    )
    same = (site == site[:, None])[died]
    at_risk, tied = (
        same & (start < time[died, None]) & (time >= time[died, None]),
        same & died & (time == time[died, None]),
    )
    count, rank = tied.sum(axis=1), np.tril(tied[:, died], -1).sum(axis=1)
    sets = (at_risk - (ties == "efron") * tied * (rank / count)[:, None]) * weights
    return lambda coef: (weights * died) @ (x @ coef) - (tied @ weights / count) @ jnp.log(sets @ jnp.exp(x @ coef))


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("cox", "censored(time, died) ~ age + ecog + sex"),
        ("cox_strata", "censored(time, died) ~ age + ecog + strata(sex)"),
        ("cox_entry", "censored(stop, event, entry=start) ~ age + surgery + transplant"),
    ],
)
def test_it_is_coxph(data_folder, name, formula):
    case = json.loads((data_folder / "inference" / "results.json").read_text())[name]
    frame, curve = pd.read_csv(data_folder / "inference" / case["data"]), case["survival_of_second_row"]
    fitted = lhx.fit_frame(lhx.Cox(), formula, frame)
    close(fitted.to_frame()[["estimate", "stderr"]].to_numpy(), pd.DataFrame(case["table"]).to_numpy(), 1e-7)
    close(fitted.loglik, case["loglik"])
    factor = 1 - 1 / frame[case["cluster"]].nunique() if case["cluster"] else 1
    close(fitted.with_errors("HC0", clusters=case["cluster"]).result.stderr.coef * factor**0.5, case["robust_se"], 1e-7)
    close(fitted.proportionality()[["statistic", "df"]].to_numpy(), pd.DataFrame(case["proportionality"]).to_numpy())
    found = fitted.predictions(frame.iloc[[1]], of="survival", at=curve["at"]).rename(columns={"time": "at"})
    close(found[list(curve)].to_numpy(), pd.DataFrame(curve).to_numpy())


@pytest.mark.parametrize("ties", ["efron", "breslow"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_it_maximises_the_partial_likelihood(ties, is_weighted):
    weights = FRAME.w.to_numpy() ** (0.5 * is_weighted)
    result, partial = lhx.fit(lhx.Cox(ties), None, arrays(FRAME), weights=weights), written_out(FRAME, ties, weights)
    value, gradient, hessian = jax.jit(lambda b: (partial(b), jax.grad(partial)(b), jax.hessian(partial)(b)))(
        result.params.coef
    )
    close(result.loglik, value)
    close(gradient, np.zeros(3), 1e-5)
    close(result.cov, np.linalg.inv(-hessian))


def test_the_derivatives_that_are_written_out_are_the_automatic_ones():
    model, weights = lhx.Cox(), FRAME.w.to_numpy(float)
    data, params = model.convert(arrays(FRAME))[0], model.init(arrays(FRAME))._replace(coef=np.array([0.1, -0.3, 0.2]))

    def terms(coef):
        return model(params._replace(coef=coef), model.prepare(data, jnp.asarray(weights)))

    scores, hessian = jax.jit(lambda b: (jax.jacfwd(terms)(b), jax.hessian(lambda b: weights @ terms(b))(b)))(
        params.coef
    )
    with on_host(float):
        sets, directions = model.prepare(data, weights), np.arange(6.0).reshape(2, 3)
        close(model.row_scores(params, sets), scores)
        close(model.derivatives(params, sets, weights)[1], -hessian, rtol=1e-7)
        close(model.expansion(params, sets, weights, directions)[2], -directions @ hessian, rtol=1e-7)
        close(model.derivatives(params, sets, weights)[0], weights @ scores)


def test_efrons_means_are_the_sums_for_any_count():
    shares, counts = (part.ravel() for part in np.meshgrid([1e-12, 1e-4, 0.3, 0.999, 1], [1.0, 2, 9, 10, 11, 50, 1e5]))
    with on_host(float):
        found = np.array(efron_means(shares, counts)).T
    for own, share, count in zip(found, shares, counts, strict=True):
        y = 1 - share * np.arange(count) / count
        close(own, [np.mean(np.log(y)), np.mean(1 / y), np.mean(y**-2)], 1e-9, 1e-8)


def test_whole_weights_are_repeated_rows_in_every_answer():
    frame = FRAME.assign(w=FRAME.w * (FRAME.index % 10 > 0))
    fits = (
        lhx.fit_frame(lhx.Cox(), FORMULA, frame, weights="w"),
        lhx.fit_frame(lhx.Cox(), FORMULA, frame.loc[frame.index.repeat(frame.w)]),
    )
    for answer in (
        lambda fit: fit.to_frame(),
        lambda fit: fit.with_errors("HC1").to_frame(),
        lambda fit: fit.proportionality(),
        lambda fit: fit.effects(),
        lambda fit: fit.predictions(FRAME[:3], of="survival", at=[0.5, 2, 7]),
    ):
        close(*(answer(fit).select_dtypes(float).to_numpy() for fit in fits))


def test_splitting_a_row_in_time_changes_nothing_and_a_curve_runs_from_time_zero():
    whole = FRAME.assign(start=0.0, id=FRAME.index)
    split = pd.concat([whole.assign(time=whole.time / 3, died=False), whole.assign(start=whole.time / 3)])
    one, other = (lhx.fit_frame(lhx.Cox(), FORMULA, own).with_errors("HC0", clusters="id") for own in (whole, split))
    close(one.result.cov, other.result.cov)
    curves = (
        fit.predictions(own[-2:], of="survival", at=[1, 5]).to_numpy() for fit, own in ((one, whole), (other, split))
    )
    close(*curves)


def test_groups_a_file_and_polars_give_the_same_answers(tmp_path):
    fitted, rows = lhx.fit_frame(lhx.Cox(), FORMULA, pl.from_dict(FRAME.to_dict("list")), by="g"), FRAME[FRAME.g == 1]
    alone = lhx.fit_frame(lhx.Cox(), FORMULA, rows)
    lhx.save(tmp_path / "cox.npz", fitted)
    expected = alone.predictions(rows[:4], of="survival", at=[2, 4])
    for own in (fitted, fitted[1], lhx.load(tmp_path / "cox.npz"), lhx.load(tmp_path / "cox.npz")[1]):
        close(own.predictions(rows[:4], of="survival", at=[2, 4])[list(expected)].to_numpy(), expected.to_numpy())
    for question in ("anova", "drop1", "proportionality"):
        close(
            getattr(fitted, question)().query("g == 1").statistic.to_numpy(),
            getattr(alone, question)().statistic.to_numpy(),
        )
    close(fitted.with_errors("HC1").result.cov[1], alone.with_errors("HC1").result.cov)


def test_a_compiled_fit_and_a_resample_form_their_own_risk_sets():
    model, data = lhx.Cox(), lhx.Cox().convert(arrays(FRAME))[0]
    result = lhx.fit(model, None, data)
    close(jax.jit(lambda data: lhx.fit(model, None, data))(data).cov, result.cov)
    resamples = lhx.fit_frame(model, FORMULA, FRAME).bootstrap(jax.random.key(0), 150)
    assert np.abs(np.std(resamples.params.coef, axis=0) / result.stderr.coef - 1).max() < 0.3


def test_hazard_ratios_and_pictures():
    fitted = lhx.fit_frame(lhx.Cox(), FORMULA, FRAME)
    close(
        fitted.contrasts("arm", against="a", exponentiate=True).estimate.to_numpy(), np.exp(fitted.coef.to_numpy()[1:])
    )
    close(fitted.to_frame(exponentiate=True).estimate.to_numpy(), np.exp(fitted.coef.to_numpy()))
    close(fitted.predictions().estimate.to_numpy(), fitted.predict(FRAME))
    close(np.log(fitted.predict(FRAME)).mean(), 0)
    assert "hazard" in fitted.plot_effect("x").get_ylabel()
    rows = pd.DataFrame({"x": 50.0, "arm": ["a", "b"], "site": "n"})
    ax = fitted.plot_survival(rows)
    assert [text.get_text() for text in ax.get_legend().texts] == ["arm = a", "arm = b"]
    close(ax.lines[1].get_ydata()[[0, 3]], fitted.predictions(rows[1:], of="survival", at=[0, 3]).estimate.to_numpy())
    with pytest.warns(UserWarning, match="no row was followed"):
        fitted.predictions(rows, of="survival", at=1000)
    quiet = lhx.fit_frame(lhx.Cox(), FORMULA, FRAME.assign(died=FRAME.died & (FRAME.site == "s")))
    with pytest.warns(UserWarning, match="had no event"):
        quiet.predictions(rows, of="survival", at=2)


def test_any_family_with_tails_has_survival_curves():
    fitted = lhx.fit_frame(lhx.Regression("exponential"), "censored(time, died) ~ 1", FRAME)
    rate, times = FRAME.died.sum() / FRAME.time.sum(), np.array([0, 2, 9])
    spread = np.exp(scipy.stats.norm.ppf(0.975) / np.sqrt(FRAME.died.sum()))
    found = fitted.predictions(FRAME[:1], of="survival", at=times)
    close(found[["estimate", "low", "high"]].to_numpy(), np.exp(-rate * np.outer(times, [1, spread, 1 / spread])))
    assert len(fitted.plot_survival(FRAME[:1]).lines) == 1


def test_risks_far_apart_in_one_stratum_leave_the_others_their_digits():
    frame = FRAME.assign(
        start=0.0, extra=np.where(FRAME.site == "n", 2000.0, 0) + 900 * (FRAME.index == FRAME.time.idxmin())
    )
    frame.loc[frame.time.idxmin(), ["time", "died"]] = 0.5, True
    fitted = lhx.fit_frame(lhx.Cox(), FORMULA, frame, offset="extra")
    close(fitted.coef.to_numpy(), lhx.fit_frame(lhx.Cox(), FORMULA, frame[frame.time > 0.5]).coef.to_numpy())


@pytest.mark.parametrize("entry", ["", ", entry=start"])
@pytest.mark.parametrize(
    ("terms", "verdict"),
    [
        ("x + spared", "UNBOUNDED"),
        ("I(-time)", "UNBOUNDED"),
        ("I(x + spared) + I(x - spared)", "UNBOUNDED"),
        ("x + I(2 * x)", "SINGULAR"),
        ("x + north + strata(site)", "SINGULAR"),
    ],
)
def test_a_fit_without_a_maximum_says_why(terms, verdict, entry):
    frame = FRAME.assign(spared=1.0 * (~FRAME.died & (FRAME.g == 0)), north=0.1 * (FRAME.site == "n"))
    with pytest.warns(lhx.FitWarning):
        assert lhx.fit_frame(lhx.Cox(), f"censored(time, died{entry}) ~ {terms}", frame).result.status_name == verdict


def test_small_sets_converge_just_where_a_linear_programme_finds_a_maximum():
    rng, seen = np.random.default_rng(0), set()
    for number in range(100):
        n = rng.integers(5, 14)
        x = np.column_stack(
            [rng.normal(size=n) * 10.0 ** rng.integers(-4, 5), rng.random(n) < 0.3, rng.integers(3, size=n)]
        )
        time, died = (
            np.ceil(rng.exponential(12 * np.exp(x[:, 1:] @ [-1.5, -0.7]))),
            np.append(True, rng.random(n - 1) < 0.7),
        )
        start = np.floor(time * rng.random(n)) * (number % 2)
        leads = (x[:, None] - x)[died[:, None] & (start < time[:, None]) & (time[:, None] <= time)]
        leads /= np.abs(leads).max(axis=0) + 1e-300
        is_monotone = scipy.optimize.linprog(-leads.sum(axis=0), -leads, 0 * leads[:, 0], bounds=(-1, 1)).fun < -1e-8
        is_identified = np.linalg.matrix_rank(leads) == 3
        y = lhx.censored(time, died, entry=start if number % 2 else None)
        with quietly():
            verdict = lhx.fit(lhx.Cox(), None, (x, y)).status_name
        assert (verdict == "CONVERGED") == (is_identified and not is_monotone)
        assert verdict == "UNBOUNDED" or not (is_monotone and is_identified) or number % 2
        seen.add(verdict)
    assert {"CONVERGED", "UNBOUNDED", "SINGULAR"} <= seen


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("censored(time, time < 0) ~ x", "no events"),
        ("censored(time, died) ~ x + site + strata(site)", "both a stratum and a term"),
        ("between(start, time) ~ x", "interval-censored"),
        ("censored(time, below=2) ~ x", "left-"),
        ("censored(time, died, entry=time) ~ x", "row 0.*never at risk"),
        ("censored(time, died) ~ x:strata(site)", "term of its own"),
        ("censored(time, died) ~ x + strata(sight)", "sight"),
        ("censored(time, died) ~ x | site", "strata"),
        ("censored(time, died) ~ x + (1 | site)", "Random terms"),
        ("censored(time, died) ~ strata(site)", "no term"),
    ],
)
def test_bad_input_gets_its_own_message(formula, message):
    with pytest.raises(ValueError, match=message):
        lhx.fit_frame(lhx.Cox(), formula, FRAME)


def test_questions_that_have_no_answer_say_so():
    fitted = lhx.fit_frame(lhx.Cox(), FORMULA, FRAME)
    for question in (fitted.residuals, fitted.distribution, fitted.leverage, lambda: fitted.predictions(of="median")):
        with pytest.raises(TypeError, match="leaves open"):
            question()
    with pytest.raises(ValueError, match="needs the times"):
        fitted.predictions(of="survival")
    with pytest.raises(ValueError, match="'west'"):
        fitted.predictions(FRAME.assign(site="west"), of="survival", at=1)
    with pytest.raises(ValueError, match="is for lhx.Cox"), quietly():
        lhx.fit_frame(lhx.Regression("weibull"), FORMULA, FRAME)
