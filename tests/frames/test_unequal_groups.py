"""With `by=`, groups of very different sizes run apart, and nothing shows it but the cost."""

import tracemalloc
import warnings

import jax
import numpy as np
import pandas as pd
import pytest

import likelihax as lhx
from likelihax.frames.design import groups


def counts(sizes):
    rng = np.random.default_rng(0)
    g = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    x = rng.normal(size=len(g))
    return pd.DataFrame({"g": g, "x": x, "y": rng.poisson(np.exp(2 + x / 3)), "site": rng.integers(5, size=len(g))})


def answers(frame):
    with pytest.warns(lhx.FitWarning, match=r"2 \(g = 2\)"):
        fitted = lhx.fit_frame(lhx.GLM("poisson"), "y ~ x", frame, by="g")
    with warnings.catch_warnings(action="ignore", category=lhx.FitWarning):
        tables = [fitted.to_frame(), fitted.drop1(), fitted.profile("coef[x]").to_frame(), fitted.predictions()]
        tables += [fitted.with_errors("HC1", clusters="site").to_frame(), fitted.with_errors("pearson").to_frame()]
        return fitted, [*tables, fitted.leverage().to_frame()]


def test_every_answer_is_that_of_one_batch(monkeypatch, tmp_path):
    frame = counts([20, 900, 15, 120, 18, 800])
    frame.loc[frame.g == 2, "x"] = 1.0
    whole = answers(frame)[1]
    monkeypatch.setattr(groups, "_CELLS_WORTH_A_PROGRAM", 10)
    fitted, in_parts = answers(frame)
    assert len(fitted._snapshot.size_classes(fitted._design, fitted._grouping)) == 3
    for one, other in zip(in_parts, whole, strict=True):
        pd.testing.assert_frame_equal(one, other, rtol=1e-6)
    with pytest.warns(lhx.FitWarning, match="groups 2"):
        slopes = fitted.bootstrap(jax.random.key(0), 20).params.coef[:, :, 0]
    assert np.all(np.abs(slopes.mean(axis=1) - fitted.result.params.coef[:, 0])[np.array([1, 5])] < 0.01)
    lhx.save(tmp_path / "groups.npz", fitted)
    pd.testing.assert_frame_equal(lhx.load(tmp_path / "groups.npz", frame=frame).leverage().to_frame(), whole[-1])


@pytest.mark.parametrize(
    "family, terms", [("gaussian", "x + (1 | site)"), ("binomial", "x + (1 | pair)"), ("poisson", "x | site")]
)
def test_random_and_absorbed_effects_split_too_and_share_their_nodes(family, terms, monkeypatch):
    frame, rng = counts([60, 900, 50]), np.random.default_rng(1)
    frame["pair"] = np.where(frame.g == 1, frame.site, frame.groupby("g").cumcount() // 3)
    frame["y"] += frame.site * 2
    if family == "binomial":  # Laplace's approximation serves the large group, and not the triples of the others.
        frame["y"] = rng.logistic(size=len(frame)) < rng.normal(0, 1.5, 30)[frame.pair] / (1 + 3 * (frame.g == 1))

    def of_groups():
        fitted = lhx.fit_frame(lhx.GLM(family), f"y ~ {terms}", frame, by="g")
        tables = fitted.to_frame(), fitted.drop1(), fitted.with_errors("HC1").to_frame(), fitted.predictions()
        return (
            len(fitted._snapshot.size_classes(fitted._design, fitted._grouping)),
            fitted.result._labels.choice,
            tables,
        )

    whole = of_groups()
    monkeypatch.setattr(groups, "_CELLS_WORTH_A_CALL", 10)
    split = of_groups()
    assert (whole[0], split[0]) == (1, 2) and whole[1] == split[1]
    assert family != "binomial" or split[1].setting > 1
    for one, other in zip(split[2], whole[2], strict=True):
        pd.testing.assert_frame_equal(one, other, rtol=1e-5)


def test_memory_follows_the_rows():
    frame = counts([10_000, *[10] * 2000])
    tracemalloc.start()
    fitted = lhx.fit_frame(lhx.GLM("poisson"), "y ~ x", frame, by="g")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60e6  # One array of all the groups at the size of the largest takes 160.
    alone = lhx.fit_frame(lhx.GLM("poisson"), "y ~ x", frame[frame.g == 7])
    np.testing.assert_allclose(fitted[7].result.cov, alone.result.cov, rtol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_the_filling_stays_in_proportion(seed):
    cells = (5 * (1 + np.random.default_rng(seed).pareto(0.7, 50_000))).astype(np.int64)
    classes = groups.size_classes(cells)
    assert sorted(np.concatenate(classes)) == list(range(len(cells)))
    assert sum(len(own) * cells[own].max() for own in classes) < 3 * cells.sum() + 2**25


def test_a_group_that_loses_all_its_rows_is_named():
    frame = counts([10, 10, 10])
    frame.loc[frame.g == 1, "x"] = np.nan
    with pytest.warns(UserWarning, match="in the groups g = 1, so they have no fit"):
        assert lhx.fit_frame(lhx.GLM("poisson"), "y ~ x", frame, by="g", missing="drop").groups == [0, 2]
