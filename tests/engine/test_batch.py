import jax
import jax.numpy as jnp
import numpy as np
import pytest

import likelihax as lhx
from likelihax.engine.data import members
from likelihax.engine.run import programs
from likelihax.engine.run.batch import blocks
from likelihax.engine.setup import arguments
from likelihax.engine.setup.user_code import examined
from tests.cases import D8, LINE, close, compilations, logistic, logistic_data, quietly, same

pytestmark = pytest.mark.usefixtures("all_cores")

X, Y = D8
MIXED = np.stack([X, X, np.where(np.arange(8) == 2, np.nan, X)]), np.stack([Y, X, Y])


def test_each_member_has_its_own_verdict():
    with pytest.warns(lhx.FitWarning, match="(?s)2 of 3.*UNBOUNDED.*fit 2: X holds NaN at row 2") as caught:
        result = lhx.fit_batch(lhx.Logistic(), None, MIXED)
    assert len(caught) == 1
    assert result.status.tolist() == [lhx.Status.CONVERGED, lhx.Status.UNBOUNDED, lhx.Status.NONFINITE]
    same(result[0], lhx.fit(lhx.Logistic(), None, D8))
    same(result.best(), result[-3])
    with compilations() as compiled:
        lhx.fit_batch(lhx.Logistic(), None, (np.stack([X] * 3), np.stack([Y] * 3)))
    assert not compiled

    assert "1 CONVERGED, 1 UNBOUNDED, 1 NONFINITE" in result.summary()
    frame = result.to_frame()
    assert frame.fit.tolist() == [0, 0, 1, 1, 2, 2] and frame.status[2] == "UNBOUNDED"
    assert len(result[result.converged]) == 1
    with pytest.raises(IndexError):
        result[3]
    with pytest.raises(lhx.FitError):
        result.check()
    with pytest.raises(lhx.FitError):
        result[1:].best()


@pytest.fixture(scope="module")
def many():
    """A number of members that fills no whole number of blocks or slabs, some of them separated."""
    X, y = (np.stack(arrays) for arrays in zip(*(logistic_data(seed, 40) for seed in range(601)), strict=True))
    y[::50] = X[::50, :, 0] > 0
    with quietly():
        return X, y, lhx.fit_batch(lhx.Logistic(), None, (X, y))


def gpu_strategy(X, y):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arguments, "platform_of", lambda _: "gpu")
        return lhx.fit_batch(lhx.Logistic(), None, (X, y))


@pytest.mark.parametrize(
    "route",
    [
        jax.jit(jax.vmap(lambda X, y: lhx.fit(lhx.Logistic(), None, (X, y)))),
        jax.jit(lambda X, y: lhx.fit_batch(lhx.Logistic(), None, (X, y), batch_size=7)),
        gpu_strategy,
    ],
    ids=["vmap", "jit", "gpu"],
)
def test_every_route_gives_the_same_numbers(many, route):
    X, y, expected = many
    with quietly():
        result = route(X, y)
    assert result.status.tolist() == expected.status.tolist()
    assert (result.status[::50] == lhx.Status.UNBOUNDED).all() and result.converged.sum() > 580
    same(result[expected.converged], expected[expected.converged])


def test_responses_weights_and_strengths_zipped():
    X, y = logistic_data(0)
    responses, weights = np.stack([y, 1 - y, y]), np.random.default_rng(0).integers(3, size=(3, 80))
    strengths = [0.0, 1.0, 10.0]
    result = lhx.fit_batch(
        lhx.Logistic(),
        None,
        (X, responses),
        weights=weights,
        penalty=lhx.ridge(strengths),
        over=("data[1]", "weights", "penalty"),
    )
    for member, labels, weight, strength in zip(result, responses, weights, strengths, strict=True):
        same(member, lhx.fit(lhx.Logistic(), None, (X, labels), weights=weight, penalty=lhx.ridge(strength)))
    assert np.isnan(result.aic).tolist() == [False, True, True]


def test_over_starts():
    starts = {"intercept": jnp.array([0.0, 30, jnp.nan]), "slope": jnp.array([0.0, -80, 0])}
    with pytest.warns(lhx.FitWarning, match="NONFINITE"):
        result = lhx.fit_batch(logistic, starts, D8, over="params")
    close(result.params["slope"][:2], [2.197225] * 2)


def test_paths_of_lasso_and_of_smoothing():
    result = lhx.fit_batch(lhx.Logistic(), None, D8, penalty=lhx.lasso([0, 0.5, 1, 1.5]), over="penalty")
    close(result.params.coef, [2.197225, 1.021651, 0, 0])
    assert (result.status == lhx.Status.CONVERGED).all()
    result = lhx.fit_batch(lhx.NaiveBayes(lhx.Bernoulli(), smoothing=[0, 1]), None, D8, over="penalty")
    close(result.params.density.prob[:, 0], [1 / 4, 2 / 6])


def test_padded_sets_equal_their_own_fits():
    sets = [logistic_data(seed, n_rows) for seed, n_rows in enumerate([50, 31])]
    data, weights = lhx.pad(sets)
    for member, own in zip(lhx.fit_batch(lhx.GDA("tied"), None, data, weights=weights), sets, strict=True):
        same(member, lhx.fit(lhx.GDA("tied"), None, own))


def test_bad_weights_and_labels_fail_their_own_member():
    weights, labels = np.ones((5, 8)), np.stack([Y] * 5)
    weights[1, 0], weights[2], labels[3, 0], labels[4, 0] = -1, 0, 2, -1
    for model in (lhx.Logistic(), lhx.GDA(n_classes=2)):
        with quietly():
            result = lhx.fit_batch(model, None, (X, labels), weights=weights, over=("data[1]", "weights"))
        assert result.status.tolist() == [0] + [lhx.Status.NONFINITE] * 4


def test_progress_is_silent_unless_asked(capsys):
    for progress in ("auto", True):
        lhx.fit_batch(logistic, LINE, (np.stack([X] * 2), np.stack([Y] * 2)), progress=progress)
        assert ("2/2" in capsys.readouterr().err) == (progress is True)


def test_what_cannot_fit_in_memory_is_refused_before_anything_compiles():
    def many(count, *shape):
        return np.broadcast_to(np.zeros(shape), (count, *shape))

    with compilations() as compiled:
        with pytest.raises(ValueError, match="results of 10,000,000,000 fits.*GB.*in parts"):
            lhx.fit_batch(lhx.Logistic(), None, (X, many(10**10, 8)), over="data[1]")
        with pytest.raises(ValueError, match="batch_size=1,000,000.*GB.*Lower it"):
            lhx.fit_batch(lhx.Logistic(), None, (many(10**6, 10**4, 50), many(10**6, 10**4)), batch_size=10**6)
        with pytest.raises(ValueError, match='dense Hessian is too large.*method="auto"'):
            lhx.fit(lhx.Logistic(), None, (many(8, 10**5), Y), method="newton")
    assert not compiled


def widths_of(loglik, params, data, platform="cpu"):
    marked = arguments.make_problem(loglik, params, data, over="data").replanned(platform=platform)
    return blocks.choose_widths(members.member_shapes(examined(marked, members.member_shapes(marked))), None, 10**4)


def test_a_likelihood_that_calls_lapack_is_not_batched_on_a_cpu():
    """jaxlib's batched kernels would deadlock on this."""
    gaps = np.subtract.outer(*[np.linspace(0, 5, 40)] * 2) ** 2

    def process(logs, y):
        cov = jnp.exp(logs[0] - gaps) + jnp.exp(logs[1]) * jnp.eye(40)
        return -(jnp.sum(y * jnp.linalg.solve(cov, y.T).T, axis=1) + jnp.linalg.slogdet(cov)[1]) / 2

    def through_ours(params, y):
        return lhx.MultivariateGaussian()(lhx.MultivariateGaussian.Params(params, jnp.eye(2) * (params @ params)), y)

    y = np.random.default_rng(0).multivariate_normal(np.zeros(40), np.exp(-gaps) + np.eye(40) / 4, (64, 10))
    assert widths_of(process, np.zeros(2), y).first == 1 < widths_of(process, np.zeros(2), y, platform="gpu").first
    assert widths_of(through_ours, np.ones(2), y[..., :2]).first > 1
    result = lhx.fit_batch(process, np.zeros(2), y).check()
    close(np.exp(result.params).mean(axis=0), [1, 0.25], 0, 0.1)


def test_a_gpu_takes_as_many_fits_as_its_memory_holds(monkeypatch):
    found = []
    for memory in (2**24, 2**27):
        monkeypatch.setattr(blocks, "device_memory", lambda memory=memory: memory)
        found.append(widths_of(lhx.Logistic(), None, MIXED, platform="gpu").first)
    assert found[1] / found[0] == pytest.approx(8, rel=1e-3)


def from_far_away(mean, x):
    """Newton's steps shorten the distance by a third, so a member needs more of them the farther it starts."""
    return -((x - mean) ** 4) - (x - mean) ** 2


@pytest.mark.parametrize("method", ["newton", "em"])
def test_slow_members_are_gathered_and_resume_where_they_paused(method, monkeypatch):
    is_slow = np.arange(512) % 8 == 3
    if method == "newton":  # It pauses only on a GPU.
        monkeypatch.setattr(arguments, "platform_of", lambda _: "gpu")
        model, start, data = from_far_away, 0.0, np.where(is_slow, 1e4 + np.arange(512), 0.1)[:, None]
    else:
        model, start = lhx.Mixture(lhx.Poisson(), 2), None
        data = np.where(is_slow[:, None], [0, 1, 1, 2, 3, 4, 6, 8], [0, 1, 1, 2, 53, 54, 56, 58])
    counts, run = [], programs.Executable.__call__
    with monkeypatch.context() as patch:
        patch.setattr(programs.Executable, "__call__", lambda *call: counts.append(call[1].trees[2]) or run(*call))
        fits = lhx.fit_batch(model, start, data, batch_size=8).check()
    assert sum(counts) >= 512 + 64
    for member in (0, 3, 507):
        same(fits[member], alone := lhx.fit(model, start, data[member]), 1e-6)
        assert abs(fits.steps[member] - alone.steps) <= 1


def test_a_batchs_profiles_pause_too():
    def loglik(rate, count):
        return count * jnp.log(rate) - rate

    counts = np.resize([1.0, 1e4, 1e4, 1e4, 1e4, 1e4, 1e4, 1e4], (5000, 1))
    fits = lhx.fit_batch(loglik, np.mean(counts), counts / np.ones(30), constraints=lhx.positive())
    limits = lhx.profile(loglik, fits, counts / np.ones(30), "")
    for limit in (limits.low, limits.high):
        close(60 * (loglik(counts[:, 0], counts[:, 0]) - loglik(limit, counts[:, 0])), np.full(5000, 3.841459), 1e-4)
