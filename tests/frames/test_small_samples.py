"""Errors and tests that hold their level: adjusted ones, clustered ones, and those under each kind of weight."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import likelihax as lhx
from tests.cases import close, compilations, heard, quietly

LINE, POISSON = lhx.GLM("gaussian"), lhx.GLM("poisson")


def row(fitted, name):
    return fitted.to_frame().set_index("name").loc[name]


def rate(pvalues):
    return np.mean(np.asarray(pvalues) < 0.05)


def in_r(data_folder, name):
    case = json.loads((data_folder / "inference" / "results.json").read_text())[name]
    return case, pd.read_csv(data_folder / "inference" / case["data"])


def by_names_of_r(fitted):
    table = fitted.to_frame()
    return table.set_index(
        table.name.str.replace(r"^mean\.|coef\[|\[T\.|\]", "", regex=True).replace("intercept", "(Intercept)")
    )


def grouped(n_groups=12, seed=0):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(n_groups), rng.integers(2, 9, n_groups))
    frame = pd.DataFrame({"g": g, "arm": g % 2, "x": rng.normal(size=len(g)), "w": rng.integers(1, 4, len(g))})
    eta = 0.4 * frame.x + rng.normal(0, 0.8, n_groups)[g]
    return frame.assign(
        y=rng.normal(eta), count=rng.negative_binomial(3, 3 / (3 + np.exp(1 + eta))), size=rng.gamma(3, np.exp(eta))
    )


def design(frame, *names):
    return np.column_stack([frame[list(names)], np.ones(len(frame))])


# Levels


def test_a_treatment_of_six_cages_holds_its_level():
    rng, cage = np.random.default_rng(1), np.repeat(np.arange(6000), 10)
    frame = pd.DataFrame({"set": cage // 6, "cage": cage % 6, "treated": cage % 2})
    frame["y"] = 0.7 * rng.normal(size=6000)[cage] + rng.normal(size=len(cage))
    fitted = lhx.fit_frame(LINE, "y ~ treated + (1 | cage)", frame, by="set")
    rates = rate(row(fitted, "coef[treated]").pvalue), rate(fitted.drop1().pvalue)
    assert min(rates) > 0.03 and max(rates) < 0.07
    assert rate(row(fitted.with_errors("observed"), "coef[treated]").pvalue) > 0.15


def test_null_genes_are_not_discovered():
    rng, gene = np.random.default_rng(0), np.repeat(np.arange(2000), 6)
    frame = pd.DataFrame({"gene": gene, "treated": [0, 1] * 6000})
    frame["y"] = rng.negative_binomial(10, 10 / (10 + np.exp(rng.normal(5, 1, 2000))[gene]))
    fitted = lhx.fit_frame(lhx.GLM("negative_binomial"), "y ~ treated", frame, by="gene")
    table = lhx.wald_test(fitted, ["coef[treated]"]).to_frame()
    assert (table.qvalue < 0.05).sum() <= 3 and 0.03 < rate(table.pvalue) < 0.07


def test_ten_clusters_hold_their_level():
    rng, cluster = np.random.default_rng(0), np.repeat(np.arange(15_000), 10)
    frame = pd.DataFrame({"set": cluster // 10, "c": cluster % 10, "x": cluster % 2})
    frame["y"] = rng.normal(0, 0.5, 15_000)[cluster] + rng.normal(size=len(cluster))
    fitted = lhx.fit_frame(LINE, "y ~ x", frame, by="set").with_errors(clusters="c")
    assert 0.03 < rate(row(fitted, "coef[x]").pvalue) < 0.07


# Adjusted errors


@pytest.mark.parametrize("model", [LINE, lhx.Regression("gaussian")], ids=["GLM", "Regression"])
def test_every_test_of_least_squares_is_the_exact_one(model):
    frame = grouped(3)
    with compilations() as seen:
        fitted, null = (lhx.fit_frame(model, formula, frame) for formula in ("y ~ x", "y ~ 1"))
        tests = [
            fitted.to_frame()[:1],
            fitted.drop1(),
            fitted.anova(),
            lhx.wald_test(fitted, "x"),
            lhx.lr_test(null, fitted),
        ]
    theirs, table = stats.linregress(frame.x, frame.y), fitted.to_frame().iloc[0]
    assert not seen and table.df == len(frame) - 2
    close([np.squeeze(test.pvalue) for test in tests], [theirs.pvalue] * 5, 1e-9)
    close([table.stderr, tests[-1].statistic], [theirs.stderr, 2 * (fitted.loglik - null.loglik)])
    profile = fitted.profile("x")
    close([profile.low, profile.high], [table.low, table.high], 1e-5)
    assert (
        fitted.aic == fitted.with_errors("observed").aic
        and np.isinf(fitted.with_errors("observed").to_frame().df).all()
    )


@pytest.mark.parametrize(("family", "response"), [("gamma", "size"), ("negative_binomial", "count")])
def test_a_dispersion_is_that_of_cox_and_reid(family, response):
    frame = grouped(5)
    fitted, x, y = (
        lhx.fit_frame(lhx.GLM(family), f"{response} ~ x + arm", frame),
        design(frame, "x", "arm"),
        frame[response],
    )
    mean = fitted.predict(frame)

    def restricted(log_dispersion):
        size = np.exp(-log_dispersion)
        law = (
            stats.gamma(size, scale=mean / size).logpdf
            if family == "gamma"
            else stats.nbinom(size, size / (size + mean)).logpmf
        )
        weights = size + 0 * mean if family == "gamma" else mean / (1 + mean / size)
        return np.linalg.slogdet(x.T * weights @ x)[1] / 2 - law(y).sum()

    size = np.exp(-optimize.minimize_scalar(restricted, (-2, 0)).x)
    curvatures = size * y / mean if family == "gamma" else mean * size * (size + y) / (size + mean) ** 2
    table = fitted.to_frame()
    close(table.stderr[:3], np.sqrt(np.diag(np.linalg.inv(x.T * curvatures.to_numpy() @ x))), 0, 1e-3)
    assert table.df.tolist() == [len(frame) - 3] * 3 + [np.inf]
    close(
        lhx.fit_frame(lhx.Regression(family), f"{response} ~ x + arm", frame)
        .to_frame()
        .sort_values("estimate")
        .query("name.str.startswith('mean')")
        .stderr,
        table[:3].sort_values("estimate").stderr,
        0,
        1e-4,
    )


@pytest.mark.parametrize("n_groups", [9, 1500], ids=["by a second fit", "by one step"])
def test_a_fit_by_maximum_likelihood_has_the_errors_of_the_restricted_fit(n_groups):
    frame = grouped(n_groups)
    plain, restricted = (lhx.fit_frame(LINE, "y ~ x + arm + (1 | g)", frame, reml=reml) for reml in (False, True))
    close(plain.to_frame().stderr[:3], restricted.with_errors("observed").to_frame().stderr[:3], 0, 1e-5)
    close(plain.to_frame().df[:3], restricted.to_frame().df[:3], 0, 5e-3)


def test_balanced_cages_give_the_t_test_of_their_means():
    frame = grouped(40).groupby("g").head(2).query("g < 8")
    means = frame.groupby("g")[["arm", "y"]].mean()
    ours, theirs = (
        row(lhx.fit_frame(LINE, "y ~ arm + (1 | g)", frame), "coef[arm]"),
        stats.linregress(means.arm, means.y),
    )
    close([ours.stderr, ours.df, ours.pvalue], [theirs.stderr, 6, theirs.pvalue], 1e-5)


@pytest.mark.parametrize("name", ["split_plot", "unbalanced"])
@pytest.mark.parametrize("reml", [True, False])
def test_a_mixed_model_has_the_tables_of_lmertest(name, reml, data_folder):
    case, frame = in_r(data_folder, name)
    fitted = lhx.fit_frame(LINE, case["formula"], frame, reml=reml)
    table, theirs = by_names_of_r(fitted), pd.DataFrame(case["table"])
    close(table.stderr[theirs.index], theirs.se, 0, 2e-3)
    close(table.df[theirs.index], theirs.df, 0, 5e-3)
    for kind in (2, 3):
        ours, theirs = fitted.anova(type=kind).set_index("term"), pd.DataFrame(case[f"type{kind}"])
        assert ours.df.to_dict() == theirs.df.to_dict()
        close(ours.statistic, theirs.statistic[ours.index], 0, 2e-3)
        close(ours.df_residual, theirs.df_residual[ours.index], 0, 5e-3)


def test_a_treatment_of_two_groups_has_no_error_and_a_slope_within_them_keeps_its_own():
    frame = grouped(30).assign(g=lambda rows: rows.g % 2)
    fitted, said = heard(lambda: lhx.fit_frame(LINE, "y ~ x + arm + (1 | g)", frame))
    assert "too few groups" in said and np.isnan(row(fitted, "coef[arm]").stderr)
    close(row(fitted, "coef[x]").stderr, row(lhx.fit_frame(LINE, "y ~ x + arm", frame), "coef[x]").stderr)


FITS = {
    "least squares": (LINE, "y ~ x + arm", {}),
    "aliased": (LINE, "y ~ x + arm + I(1 - arm)", {}),
    "counts": (lhx.GLM("negative_binomial"), "count ~ x + arm", {}),
    "mixed": (LINE, "y ~ x + arm + (1 | g)", {}),
    "mixed counts": (POISSON, "count ~ x + arm + (1 | g)", {"nodes": 1}),
}


@pytest.mark.parametrize("name", FITS)
def test_groups_and_files_have_the_errors_of_single_fits_and_whole_weights_those_of_repeated_rows(name, tmp_path):
    (model, formula, options), frames = FITS[name], [grouped(8 + seed, seed).assign(set=seed) for seed in range(2)]
    with quietly():
        batch, single = (
            lhx.fit_frame(model, formula, rows, by=by, weights="w", **options)
            for rows, by in [(pd.concat(frames), "set"), (frames[1], None)]
        )
        repeated = lhx.fit_frame(model, formula, frames[1].loc[frames[1].index.repeat(frames[1].w)], **options)
        for changes in (
            {"kind": "adjusted"},
            {"kind": "observed"},
            {"clusters": "g"},
            {"kind": "HC1", "clusters": "g"},
        ):
            lhx.save(tmp_path / "fit.npz", batch.with_errors(**changes))
            fits = single.with_errors(**changes), repeated.with_errors(**changes), lhx.load(tmp_path / "fit.npz")[1]
            first, *others = (fitted.to_frame()[["stderr", "df", "pvalue"]] for fitted in fits)
            assert np.isfinite(first.stderr[0])
            for other in others:
                close(other, first, 1e-5, 1e-4, equal_nan=True)
        close(batch.anova().query("set == 1").pvalue, single.anova().pvalue, 1e-5, equal_nan=True)
    close(*(fitted.with_errors("observed").to_frame().stderr[0] for fitted in (fits[2], single)), 1e-5)


# Clusters


def test_cr2_is_bell_and_mccaffreys_with_the_matrices_written_out():
    frame = grouped(7)
    x, fitted = design(frame, "x", "arm"), lhx.fit_frame(LINE, "y ~ x + arm", frame).with_errors(clusters="g")
    maker, contrast, columns = np.eye(len(x)) - x @ np.linalg.pinv(x), np.array([1, -2, 0.5]), []
    for rows in frame.groupby("g").indices.values():
        values, axes = np.linalg.eigh(maker[np.ix_(rows, rows)])
        columns.append(maker[:, rows] @ (axes / np.sqrt(values)) @ axes.T @ (contrast @ np.linalg.pinv(x))[rows])
    gram, stderr = np.array(columns) @ np.transpose(columns), np.linalg.norm(np.array(columns) @ frame.y)
    ours = lhx.delta(fitted, lambda p: p.coef[0] - 2 * p.coef[1] + p.intercept / 2)
    close(ours.stderr, stderr)
    close(ours.conf_int()[1] - ours.value, stderr * stats.t.ppf(0.975, np.trace(gram) ** 2 / np.sum(gram**2)))


def test_clusters_of_one_row_give_hc2():
    fitted = lhx.fit_frame(POISSON, "count ~ x", grouped(40).reset_index())
    close(fitted.with_errors(clusters="index").result.cov, fitted.with_errors("HC2").result.cov)


@pytest.mark.parametrize("formula", ["y ~ x + firm", "y ~ x | firm"])
def test_a_panel_of_two_periods_has_the_errors_of_its_differences(formula):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"firm": pd.Categorical(np.arange(1000) // 2), "x": rng.normal(size=1000)})
    frame["y"] = np.repeat(rng.normal(size=500), 2) + rng.normal(size=1000)
    differences = frame.groupby("firm", observed=True)[["x", "y"]].diff().dropna()
    fitted, right = lhx.fit_frame(LINE, formula, frame), lhx.fit_frame(LINE, "y ~ 0 + x", differences)
    close(row(fitted, "coef[x]").stderr, row(right, "coef[x]").stderr, 0, 1e-6)
    for kind in ("HC1", None):
        clustered = heard(lambda: fitted.with_errors(kind, clusters="firm"))[0]
        close(row(clustered, "coef[x]").stderr, row(right.with_errors("HC1"), "coef[x]").stderr, 0, 0.01)


@pytest.mark.parametrize("kind", ["HC1", None])
def test_an_error_that_rests_on_one_cluster_is_not_given(kind):
    frame = grouped().assign(treated=lambda rows: rows.g == 3)
    fitted, said = heard(lambda: lhx.fit_frame(LINE, "y ~ x + treated", frame).with_errors(kind, clusters="g"))
    assert "single cluster" in said and fitted.to_frame().stderr.isna().tolist() == [False, True, False, False]
    fitted, said = heard(lambda: lhx.fit_frame(LINE, "y ~ arm", frame).with_errors(kind, clusters="arm"))
    assert "single cluster" in said and np.isnan(row(fitted, "coef[arm]").stderr)


@pytest.mark.parametrize(("name", "model"), [("two_way", LINE), ("gravity", POISSON)])
def test_clustered_errors_are_those_of_fixest(name, model, data_folder):
    case, frame = in_r(data_folder, name)
    fitted = lhx.fit_frame(model, case["formula"].replace("^", ":"), frame)
    table = by_names_of_r(fitted.with_errors("HC1", clusters=case["cluster"]))
    close(table.stderr[list(case["plain_se"])], list(case["clustered"]["se"].values()), 0, 2e-3)
    assert table.df.iloc[0] == frame[case["cluster"]].nunique() - 1


def test_a_cluster_bootstrap_serves_the_slope_beside_the_clusters_own_levels():
    rng, firm = np.random.default_rng(0), np.repeat(np.arange(8), 6)
    frame = pd.DataFrame({"firm": firm, "x": rng.normal(size=48)})
    frame["y"] = rng.poisson(np.exp(2 + 0.3 * frame.x + rng.normal(0, 0.3, 8)[firm]))
    with quietly():
        resamples = lhx.fit_frame(POISSON, "y ~ x + C(firm)", frame).bootstrap(jax.random.key(0), 10, clusters="firm")
    line = next(line for line in resamples.summary().splitlines() if line.startswith("coef[x]"))
    close(float(line.split()[2]), np.std(resamples.params.coef[:, 0], ddof=1), 0, 1e-4)


# Weights


def test_a_common_factor_on_sampling_weights_changes_nothing():
    frame = grouped().assign(w=lambda rows: rows.w / 7)
    one, other = (lhx.fit_frame(LINE, "y ~ x", frame.assign(w=frame.w * k), weights="w") for k in (1, 100))
    close(one.result.cov, other.result.cov, 1e-12)
    close(one.result.n_obs, len(frame))
    assert "sampling weights" in one.summary() and "HC1" in one.summary() and np.isnan(one.aic)
    whole = lhx.fit_frame(LINE, "y ~ x", frame.assign(w=np.round(frame.w * 7)), weights="w", weight_kind="sampling")
    close(whole.result.cov, one.result.cov, 1e-12)
    assert heard(lambda: lhx.lr_test(lhx.fit_frame(LINE, "y ~ 1", frame, weights="w"), one))[0] is None


def test_weights_of_each_kind_give_the_errors_of_r(data_folder):
    case, frame = in_r(data_folder, "weights")
    frame["w"] = frame.error**-2
    precision, sampling = (
        lhx.fit_frame(LINE, case["formula"], frame, weights="w", weight_kind=kind) for kind in ("precision", "auto")
    )
    for fitted, theirs in [(precision, case["precision"]), (sampling.with_errors("HC0"), case["sampling_HC0"])]:
        close(by_names_of_r(fitted).loc[list(theirs["se"]), ["estimate", "stderr"]], pd.DataFrame(theirs), 0, 1e-5)


@pytest.mark.parametrize("kind", ["adjusted", "pearson"])
def test_the_footer_weighs_the_rows_by_an_offset_on_the_deviation(kind):
    frame = grouped()
    fitted = lhx.fit_frame(lhx.Regression("gaussian"), ["y ~ x", "sd ~ 1 + offset(-log(w) / 2)"], frame).with_errors(
        kind
    )
    weighted = lhx.fit_frame(LINE, "y ~ x", frame, weights="w", weight_kind="precision").with_errors(kind)
    assert f"F {fitted.to_frame().z[0] ** 2:.4g} on 1 and {len(frame) - 2}" in fitted.summary()
    assert fitted.summary().splitlines()[-3:] == weighted.summary().splitlines()[-3:]
    close(fitted.loglik, weighted.loglik)


def test_precisions_need_a_dispersion_and_a_kind_needs_weights():
    with pytest.raises(ValueError, match="divides a dispersion"):
        lhx.fit_frame(POISSON, "count ~ x", grouped(), weights="w", weight_kind="precision")
    with pytest.raises(ValueError, match="Pass those too"):
        lhx.fit_frame(LINE, "y ~ x", grouped(), weight_kind="sampling")


# Likelihood ratios


def test_lr_test_compares_the_data_and_not_the_names():
    frame = grouped().assign(y=lambda rows: rows.y + 20)
    null, right = (lhx.fit_frame(LINE, formula, frame[:-1]) for formula in ("y ~ x", "y ~ x + arm"))
    for full in (lhx.fit_frame(LINE, "log(y) ~ x + arm", frame[:-1]), lhx.fit_frame(LINE, "y ~ x + arm", frame[1:])):
        with pytest.raises(ValueError, match="different rows or responses"):
            lhx.lr_test(null, full)
    shuffled = lhx.fit_frame(LINE, "z ~ x + arm", frame[:-1].rename(columns={"y": "z"}).sample(frac=1, random_state=0))
    close(lhx.lr_test(null, shuffled).pvalue, lhx.lr_test(null, right).pvalue)


def test_reml_fits_compare_whatever_their_terms_are_called():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(15), 8)
    frame = pd.DataFrame(
        {"g": g, "h": np.tile(np.arange(8), 15), "a": rng.choice(list("pq"), 120), "b": rng.choice(list("uv"), 120)}
    )
    frame["y"] = rng.normal(size=15)[g] + rng.normal(size=8)[frame.h] + rng.normal(size=120)
    formulas = "y ~ a * b + (1 | g)", "y ~ a * b + (1 | g) + (1 | h)", "y ~ b * a + (1 | g) + (1 | h)"
    null, full, swapped = (lhx.fit_frame(LINE, formula, frame, reml=True) for formula in formulas)
    close(lhx.lr_test(null, swapped).statistic, lhx.lr_test(null, full).statistic, 1e-5)


def test_default_fits_that_integrate_differently_are_made_alike_and_chosen_rules_are_refused():
    frame = grouped(40).assign(flag=lambda rows: rows.y > 0, h=lambda rows: rows.index % 6)
    formulas = "flag ~ x + (1 | g)", "flag ~ x + (1 | g) + (1 | h)"
    null, full = (lhx.fit_frame(lhx.Logistic(), formula, frame) for formula in formulas)
    laplace = lhx.fit_frame(lhx.Logistic(), formulas[0], frame, nodes=1)
    assert null.model.nodes > 1 == full.model.nodes
    close(lhx.lr_test(null, full).statistic, lhx.lr_test(laplace, full).statistic)
    with pytest.raises(ValueError, match="nodes=5 and nodes=1"):
        lhx.lr_test(lhx.fit_frame(lhx.Logistic(), formulas[0], frame, nodes=5), full)
