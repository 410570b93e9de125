"""The tables that a paper needs: tests of terms, marginal means, contrasts, and fits side by side."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from statsmodels.stats.anova import anova_lm
from statsmodels.stats.multitest import multipletests

import likelihax as lhx
from likelihax.support.numerics import studentized_range
from tests.cases import close, heard, quietly

LINE, POISSON = lhx.GLM("gaussian"), lhx.GLM("poisson")


def unbalanced(n=150, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {"a": rng.choice(list("pqr"), n, p=[0.5, 0.3, 0.2]), "b": rng.choice(list("uv"), n, p=[0.7, 0.3])}
    )
    frame = frame.assign(c=rng.integers(2, size=n) > 0, x=rng.gamma(3, size=n), g=rng.integers(10, size=n))
    eta = 0.2 * frame.x + 0.5 * frame.a.eq("q") * frame.b.eq("v") + np.sin(frame.g) / 2
    return frame.assign(y=rng.normal(eta), count=rng.poisson(np.exp(eta)))


@pytest.mark.parametrize("terms", ["{a} * {b} * {c}", "{a} * x + {b}", "{a} * {b} + x + {a}:x + I(x**2)"])
def test_type_iii_is_the_test_under_sum_coding_whatever_the_coding(terms):
    frame = unbalanced()
    summed = "y ~ " + terms.format(**{name: f"C({name}, Sum)" for name in "abc"})
    theirs = anova_lm(smf.ols(summed, frame).fit(), typ=3).F[1:-1]
    for formula in (summed, "y ~ " + terms.format(a="a", b="b", c="c")):
        close(np.sort(lhx.fit_frame(LINE, formula, frame).anova(type=3).statistic), np.sort(theirs))


def test_type_ii_of_least_squares_is_the_fall_in_the_sum_of_squares():
    frame = unbalanced()
    theirs = anova_lm(smf.ols("y ~ a * b * c + x", frame).fit(), typ=2)
    ours = lhx.fit_frame(LINE, "y ~ a * b * c + x", frame).anova().set_index("term")
    close(ours[["statistic", "df", "pvalue"]], theirs.loc[ours.index, ["F", "df", "PR(>F)"]])
    absorbed, dummies = (
        lhx.fit_frame(LINE, f"y ~ a * b {end}", frame).anova().set_index("term") for end in ("| g", "+ C(g)")
    )
    close(absorbed, dummies.loc[absorbed.index])


def test_without_a_dispersion_the_test_is_chi_squared_and_an_empty_cell_costs_a_degree_of_freedom():
    with quietly():
        fitted = lhx.fit_frame(POISSON, "count ~ a * b", unbalanced().query("a != 'r' or b != 'v'"))
    table = fitted.anova()
    assert table.df.tolist() == [2, 1, 1] and np.isinf(table.df_residual).all()
    close(table.pvalue, stats.chi2.sf(table.statistic, table.df))
    means, said = heard(lambda: fitted.means("a"))
    assert means.estimate.isna().tolist() == [False, False, True] and "do not determine 1 of the means" in said


@pytest.mark.parametrize("name", ["means_split_plot", "means_by_visit", "means_binomial"])
def test_means_and_contrasts_are_those_of_emmeans(name, data_folder):
    case = json.loads((data_folder / "inference" / "results.json").read_text())[name]
    frame = pd.read_csv(data_folder / "inference" / case["data"])
    if name == "means_binomial":
        fitted = lhx.fit_frame(lhx.GLM("binomial"), "claims ~ district + age", frame, trials="holders")
    else:
        fitted = lhx.fit_frame(LINE, case["formula"], frame, reml=True)
    ours, theirs = fitted.means(case["of"], by=case["within"]), pd.DataFrame(case["means"])
    labels = theirs.select_dtypes(exclude="number")
    assert ours[labels.columns].values.tolist() == labels.values.tolist()
    close(
        ours.replace(np.inf, np.nan).dropna(axis=1).drop(columns=labels.columns),
        theirs.select_dtypes("number"),
        0,
        1e-4,
    )
    ours, theirs = fitted.contrasts(case["of"], by=case["within"]), pd.DataFrame(case["pairs"])
    assert ours.contrast.tolist() == theirs.contrast.tolist()
    close(ours[["estimate", "stderr", "pvalue"]], theirs[["estimate", "SE", "p.value"]], 1e-12, 1e-4)


def test_means_average_the_links_scale_over_the_whole_grid_in_each_group():
    frame = unbalanced(300).assign(set=np.arange(300) % 2)
    fitted = lhx.fit_frame(POISSON, "count ~ a * b + a:c + log(x) * b + offset(x / 9)", frame, by="set")
    grid = pd.MultiIndex.from_product(
        [[0, 1], list("pqr"), list("uv"), [False, True]], names=["set", "a", "b", "c"]
    ).to_frame(False)
    grid["x"] = frame.groupby("set").x.mean()[grid.set].to_numpy()
    right = grid.assign(eta=np.log(fitted.predict(grid))).groupby(["set", "b"]).eta.mean()
    close(fitted.means("b").estimate, np.exp(right))
    ratios = fitted.contrasts("b", exponentiate=True)
    close(ratios.estimate, np.exp(right[:, "u"] - right[:, "v"]))
    close(ratios.iloc[1, 2:].astype(float), fitted[1].contrasts("b", exponentiate=True).iloc[0, 1:].astype(float))


def test_contrasts_are_adjusted_as_tukey_and_holm_do():
    frame = unbalanced(25)
    fitted, theirs, pairs = (
        lhx.fit_frame(LINE, "y ~ a", frame),
        stats.tukey_hsd(*(rows.y for _, rows in frame.groupby("a"))),
        np.triu_indices(3, 1),
    )
    ours, limits = fitted.contrasts("a"), theirs.confidence_interval()
    close(ours[["pvalue", "low", "high"]].T, [theirs.pvalue[pairs], limits.low[pairs], limits.high[pairs]], 1e-5)
    plain = fitted.contrasts("a", against="p", adjust=None)
    assert plain.contrast.tolist() == ["q - p", "r - p"]
    close(
        plain[["estimate", "stderr", "pvalue", "low"]], fitted.to_frame()[["estimate", "stderr", "pvalue", "low"]][:2]
    )
    close(
        fitted.contrasts("a", adjust="holm").pvalue,
        multipletests(fitted.contrasts("a", adjust=None).pvalue, method="holm")[1],
    )


@pytest.mark.parametrize("k", [2, 5, 60])
def test_the_studentized_range_is_scipys(k):
    q, df = (grid.ravel() for grid in np.meshgrid([0.5, 4, 7], [1, 2.5, 30, np.inf]))
    close(studentized_range.tail(q, k, df), stats.studentized_range.sf(q, k, df), 1e-10, 1e-4)
    close(studentized_range.tail(studentized_range.quantile(0.95, k, df), k, df), np.full(len(df), 0.05))
    far = np.array([30.0, 30.0]), np.array([8, 200.0])
    close(studentized_range.tail(far[0], 2, far[1]), 2 * stats.t.sf(far[0] / np.sqrt(2), far[1]), 0, 1e-4)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda fitted: fitted.means("x"), r"Write it as C\(x\)"),
        (lambda fitted: fitted.means("nothing"), "Those are 'a', 'b'"),
        (lambda fitted: fitted.means("a", by="a"), "does not name too"),
        (lambda fitted: fitted.contrasts("a", against="z"), "one of the levels"),
        (lambda fitted: fitted.contrasts("a", exponentiate=True), "no ratio"),
        (lambda fitted: fitted.contrasts("a", adjust="sidak"), "holm"),
        (lambda fitted: fitted.anova(type=1), "2 or 3"),
        (lambda fitted: fitted.with_errors(), "needs a kind"),
        (lambda fitted: fitted.with_errors("CR2"), "Name their column"),
        (lambda fitted: lhx.table([fitted]), "dict of fits"),
    ],
)
def test_a_bad_request_names_its_remedy(ask, message):
    with pytest.raises(ValueError, match=message):
        ask(lhx.fit_frame(LINE, "y ~ a + b + x", unbalanced()))


def test_the_summary_has_sections_and_the_formulas_own_names():
    frame = unbalanced()
    fitted = lhx.fit_frame(LINE, "y ~ x + b + (1 | g)", frame)
    starts = [line.split("  ")[0] for line in fitted.summary().splitlines()[7:15]]
    assert starts[:5] == ["Fixed effects:", "Intercept", "x", "b[T.v]", ""]
    assert starts[5:] == ["Variances, as standard deviations:", "sd(Intercept | g)", "sd(residual)"]
    assert f"{float(fitted.result.params.dispersion) ** 0.5:.6g}" in fitted.summary().splitlines()[14]
    assert fitted.coef.index.tolist() == starts[1:4] and fitted.coef.x == fitted.result.params.coef[0]
    assert lhx.wald_test(fitted, "x").pvalue == lhx.wald_test(fitted, "coef[x]").pvalue
    both = lhx.fit_frame(lhx.Regression("gaussian"), ["y ~ x", "sd ~ x"], frame, by="b")
    assert both.coef.columns.tolist() == ["Intercept", "x", "sd: Intercept", "sd: x"] and both.coef.index.tolist() == [
        "u",
        "v",
    ]
    assert "Effects on sd (log scale):" in both["u"].summary()
    with pytest.raises(ValueError, match="Say which"):
        lhx.wald_test(both, "x")


def test_a_caption_is_no_header_and_stays_text():
    fitted = lhx.fit_frame(LINE, "y ~ a + `<b>`", unbalanced().rename(columns={"b": "<b>"}))
    table = fitted.means("a")
    assert table.columns.name is None and repr(table).startswith("Means, averaged over <b>\n")
    assert "<p>Means, averaged over &lt;b&gt;</p>" in table._repr_html_()


def test_fits_stand_side_by_side_and_only_likelihoods_of_the_same_rows_are_compared():
    frame = unbalanced()
    small, large = (lhx.fit_frame(LINE, formula, frame) for formula in ("y ~ x", "y ~ x + b + (1 | g)"))
    table, slope = lhx.table({"small": small, "large": large}), large.to_frame().iloc[0]
    assert table.index[:3].tolist() == ["Intercept", "x", "b[T.v]"] and table.small["b[T.v]"] == ""
    assert table.large.x == f"{slope.estimate:.4g} ({slope.stderr:.4g})" and table.large.n == "150"
    assert table.loc["ΔAIC"].tolist() == [f"{small.aic - large.aic:.2f}", "0.00"]
    other = lhx.table({"y": small, "count": lhx.fit_frame(LINE, "count ~ x", frame)})
    assert other.loc["ΔAIC"].tolist() == ["", ""] and "do not compare" in repr(other)


def test_a_likelihood_of_one_term_has_no_count_and_still_compares():
    def terms(mean, x):
        return -((x - mean) ** 2) / 2

    by_row, whole = (lhx.fit(loglik, 0.0, [1.0, 3.0]) for loglik in (terms, lambda *given: terms(*given).sum()))
    table = lhx.table({"by row": by_row, "whole": whole})
    assert table.loc["n"].tolist() == ["2", ""] and table.loc["ΔAIC"].tolist() == ["0.00", "0.00"]
    assert "nan" not in whole.summary()
