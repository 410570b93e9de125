import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from matplotlib.text import Text
from sklearn.linear_model import Perceptron
from sklearn.naive_bayes import GaussianNB

import likelihax as lhx
from tests.cases import close, logistic_data

X, Y = logistic_data(0, 80, 2)
NAMES = ["$x_1$", r"_<script>$\nonsense$"]
FRAME = pd.DataFrame(X, columns=NAMES)


@pytest.fixture
def ax():
    figure, ax = plt.subplots()
    yield ax
    plt.close(figure)


def assert_shown_as_text(ax, names):
    ax.figure.canvas.draw()
    for name in names:
        texts = [text for text in ax.findobj(Text) if name in text.get_text() and text.get_visible()]
        assert texts and not any(text.get_parse_math() for text in texts)


def test_learning_curves(ax):
    curves = lhx.compare(
        X, Y, dict(zip(NAMES, [Perceptron(), GaussianNB()], strict=True)), train_sizes=[9, 50], splits=3
    )
    assert curves.plot(ax=ax) is ax
    close([line.get_ydata() for line in ax.lines], curves.to_frame().error.to_numpy().reshape(2, 2, 3).mean(axis=2))
    assert_shown_as_text(ax, NAMES)
    ax.clear()
    assert len(curves.plot("log_loss", ax=ax).lines) == 1


def test_coefficients(ax):
    result = lhx.fit(lhx.Logistic(), None, (FRAME, Y))
    assert result.plot("coef", 0.9, ax=ax) is ax
    limits = np.array(ax.collections[0].get_segments())[:, :, 0]
    close(limits.T, [limit.coef for limit in result.conf_int(0.9)])
    assert_shown_as_text(ax, NAMES)


@pytest.mark.parametrize("heads", [0, 3])
def test_a_profile_is_the_binomial_deviance(ax, heads):
    model, x = lhx.Bernoulli(), pd.DataFrame({NAMES[0]: np.arange(10) < heads})
    interval = lhx.profile(model, lhx.fit(model, None, x), x, "prob[0]")
    values, deviances = interval.plot(ax=ax).lines[0].get_data()
    assert len(values) == (21 if heads else 11) and values[-1] > interval.high and np.all(np.diff(values) > 0)
    loglik = scipy.stats.binom.logpmf
    close(deviances, 2 * (loglik(heads, 10, heads / 10) - loglik(heads, 10, values)), 1e-7)
    assert_shown_as_text(ax, NAMES[:1])


def test_regions(ax):
    model, loss = lhx.Logistic(), [[0, 1], [3, 0]]
    params = lhx.fit(model, None, (FRAME, Y)).params
    assert lhx.plot_regions(model, params, FRAME, Y, loss=loss, classes=NAMES, ax=ax) is ax
    clear = np.abs(model.predict_proba(params, X)[:, 1] - 0.25) > 0.01
    inside = ax.collections[2].get_paths()[0].contains_points(X)
    assert np.array_equal(inside[clear], model.predict(params, X, loss)[clear])
    assert_shown_as_text(ax, NAMES)
    with pytest.raises(ValueError, match=r"shape \(n, 2\)"):
        lhx.plot_regions(model, params, X[:, 0])


@pytest.mark.parametrize("density", [lhx.Gaussian(), lhx.Poisson(), lhx.Exponential()], ids=repr)
def test_densities_stay_in_their_support(ax, density):
    x, model = FRAME[NAMES[:1]].abs().mul(5).round(), lhx.NaiveBayes(density)
    params = lhx.fit(model, None, (x, Y)).params
    grid, posterior = lhx.plot_densities(model, params, x, ax=ax).lines[0].get_data()
    close(posterior, jax.nn.softmax(np.stack([model(params, (grid, 0 * grid + k)) for k in (0, 1)]), axis=0)[1], 1e-12)
    assert grid[0] <= x.min().item() + 0.1 and grid[-1] >= x.max().item()
    assert_shown_as_text(ax, NAMES[:1])
