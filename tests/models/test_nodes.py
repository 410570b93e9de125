"""A default mixed fit is at the exact likelihood's best maximum, or says that it is not."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import likelihax as lhx
from tests.cases import close, compilations, same, status

GAUSSIAN, SD = lhx.GLM("gaussian"), "random[sd(Intercept | g)]"


def estimate(fitted, name):
    return fitted.to_frame().set_index("name").estimate[name]


def pairs(seed, sd=0.0, level=-3.0, n_groups=500):
    rng, g = np.random.default_rng(seed), np.repeat(np.arange(n_groups), 2)
    x = rng.normal(size=len(g))
    effects = sd * rng.normal(size=n_groups)[g] if sd else 0
    return pd.DataFrame({"g": g, "x": x, "y": rng.binomial(1, special.expit(level + 0.5 * x + effects))})


def integral(params, frame):
    u = np.linspace(-8, 8, 801)
    eta = float(params.intercept) + float(params.coef[0]) * frame.x.to_numpy()[:, None] + float(params.random[0]) * u
    logs = pd.DataFrame(special.log_expit((2 * frame.y.to_numpy()[:, None] - 1) * eta)).groupby(frame.g).sum()
    return special.logsumexp(logs + stats.norm.logpdf(u), axis=1, b=u[1] - u[0]).sum()


def test_rare_events_in_pairs_show_no_false_random_effect():
    """The true deviation is 0. Laplace's approximation gives 8.02, in glmmTMB too."""
    frame = pairs(12)
    with compilations() as seen:
        fitted = lhx.fit_frame(lhx.Logistic(), "y ~ x + (1 | g)", frame)
    assert fitted.random_cov["g"][0, 0] < 0.1 and abs(estimate(fitted, "coef[x]") - 0.54) < 0.02
    assert "by quadrature with" in fitted.summary() and not seen
    assert estimate(lhx.fit_frame(lhx.Logistic(), fitted.formula, frame, nodes=1), SD) > 8


@pytest.mark.parametrize(("sd", "n_groups", "how"), [(2.0, 200, "quadrature"), (0.3, 20, "Laplace")])
def test_the_log_likelihood_is_the_integral_and_the_summary_says_how(sd, n_groups, how, tmp_path):
    frame = pairs(1, sd, 0.0, n_groups)
    fitted = lhx.fit_frame(lhx.Logistic(), "y ~ x + (1 | g)", frame)
    close(fitted.result.loglik, integral(fitted.result.params, frame), 0.1)
    lhx.save(tmp_path / "fit.npz", fitted)
    assert how in fitted.summary() == lhx.load(tmp_path / "fit.npz", frame=frame).summary()
    assert np.isfinite([fitted.drop1().pvalue[0], fitted.profile("coef[x]").high]).all()


def test_the_groups_of_by_share_a_rule_that_suits_them_all():
    frames = [pairs(2, 2.0, 0.0, 60).assign(set=0), pairs(1, 0.2, 0.0, 12).assign(set=1)]
    fitted = lhx.fit_frame(lhx.Logistic(), "y ~ x + (1 | g)", pd.concat(frames), by="set")
    for result, frame in zip(fitted.result, frames, strict=True):
        close(result.loglik, integral(result.params, frame), 0.03)


def test_a_likelihood_of_your_own_chooses_alike_and_what_follows_keeps_the_choice():
    def logistic(p, u, data):
        return jax.nn.log_sigmoid((2 * data[1] - 1) * (p[1] + p[0] * data[0] + p[2] * u[:, 0]))

    frame = pairs(1, 2.0, 0.0, 200)
    fitted, model = lhx.fit_frame(lhx.Logistic(), "y ~ x + (1 | g)", frame), lhx.marginal(logistic)
    result = lhx.fit(model, np.array([0.0, 0.0, 1.0]), data := lhx.grouped((frame.x, frame.y), frame.g))
    close([result.loglik, *result.params], [fitted.result.loglik, *fitted.to_frame().estimate])
    assert f"quadrature with {fitted.model.nodes} nodes" in result.summary()
    assert np.isfinite(lhx.sandwich(model, result, data).stderr).all()
    close(model(result.params, data).sum(), integral(fitted.result.params, frame), 1e-3)


def test_a_zero_inflated_fit_with_a_group_of_zeros():
    """Laplace's approximation has a spike there, on which it stalls. 15 nodes give −169.16."""
    rng, g = np.random.default_rng(11), np.repeat(np.arange(15), 5)
    x = rng.normal(size=75)
    y = rng.poisson(np.exp(1.5 + 0.4 * x + rng.normal(0, 1.2, 15)[g])) * (rng.random(75) > 0.35)
    model, frame = lhx.Regression(lhx.zero_inflated("poisson")), pd.DataFrame({"g": g, "x": x, "y": y})
    fitted = lhx.fit_frame(model, "y ~ x + (1 | g)", frame)
    assert status(fitted.result) == "CONVERGED"
    close([fitted.result.loglik, estimate(fitted, "mean.coef[x]")], [-169.16, 0.3079], 0.01)


def test_where_quadrature_cannot_be_had_a_poor_approximation_is_flagged(tmp_path):
    frame = pairs(12).assign(top=lambda own: own.g // 50)
    with pytest.warns(lhx.FitWarning, match="approximation is poor"):
        fitted = lhx.fit_frame(lhx.Logistic(), "y ~ x + (1 | top) + (1 | g)", frame)
    lhx.save(tmp_path / "fit.npz", fitted)
    for other in (fitted, fitted.with_errors("HC0"), lhx.load(tmp_path / "fit.npz")):
        row = other.to_frame().set_index("name").loc[SD]
        assert row.flagged and row[["stderr", "low", "high"]].isna().all() and "is poor" in other.summary()
    with pytest.raises(ValueError, match="has no profile"):
        fitted.profile(SD)


def test_a_deviation_that_no_rule_can_reach_is_flagged():
    with pytest.warns(lhx.FitWarning) as warned:
        fitted = lhx.fit_frame(lhx.Logistic(), "I(g % 2) ~ x + (1 | g)", pairs(0, n_groups=30))
    assert "Even 99 nodes" in str(warned[-1].message) and fitted.to_frame().flagged.tolist() == [False, False, True]


def confounded(seed):
    rng, g = np.random.default_rng(seed), np.repeat(np.arange(10), 4)
    u = rng.normal(0, 3, 10)[g]
    x = u + rng.normal(0, 0.5, 40)
    return pd.DataFrame({"g": g, "x": x, "y": -(x - u) + u + rng.normal(0, 0.6, 40)})


@pytest.mark.parametrize("options", [{}, {"starts": 2}])
def test_the_higher_maximum_when_the_slopes_within_and_between_levels_differ(options):
    """As lmer has it."""
    fitted = lhx.fit_frame(GAUSSIAN, "y ~ x + (1 | g)", confounded(28), **options)
    close([fitted.result.loglik, estimate(fitted, "coef[x]")], [-54.29611, -1.336207], 1e-4)


@pytest.mark.parametrize("reml", [False, True])
def test_no_start_on_either_side_ends_higher(reml):
    frames = [confounded(seed).assign(set=seed) for seed in range(20, 30)]
    fitted = lhx.fit_frame(GAUSSIAN, "y ~ x + (1 | g)", pd.concat(frames), by="set", reml=reml)
    for result, frame in zip(fitted.result, frames, strict=True):
        starts = (result.params._replace(coef=[slope], random=[sd]) for slope, sd in ((-1.0, 6.0), (1.0, 0.3)))
        ends = [lhx.fit_frame(GAUSSIAN, fitted.formula, frame, reml=reml, params=start).result for start in starts]
        same(result, max(ends, key=lambda end: end.loglik), 1e-5)
