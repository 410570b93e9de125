import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.special

import likelihax as lhx
from likelihax.models import chain
from tests.cases import close, flat, published, status


def with_tables(start, transition, emission, **options):
    model = lhx.HMM(lhx.Categorical(), len(start), **options)
    density = lhx.Categorical().init([0, 1])._replace(prob=np.array(emission)[:, None])
    return model, model.Params(np.array(start), np.array(transition), density)


H, H_PARAMS = with_tables([0.6, 0.4], [[0.7, 0.3], [0.4, 0.6]], [[0.9, 0.1], [0.2, 0.8]], missing=True)
LENGTHS = [3, 1, 0, 4]


@jax.jit
def recursions(scores, links, data):
    def summed(both):
        return chain.log_partition(*both, data).sum()

    both = scores, links
    counts, curvature = chain.expected_counts(*both, data, jnp.ones(len(data)))[1], jax.hessian(summed)(both)[1][1]
    predictions = chain.marginals(*both, data)[0], chain.find_paths(*both, data)[0]
    return chain.log_partition(*both, data), *predictions, jax.grad(summed)(both), counts, curvature


@pytest.mark.parametrize(("size", "zeros"), [(1, 0), (1, 0.3), (100, 0), (2000, 0), (2000, 0.3)])
def test_the_recursions_match_enumeration(size, zeros):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        scores, links = size * rng.normal(size=(8, 3)), size * rng.normal(size=(3, 3))
        scores[:, 1:][rng.random((8, 2)) < zeros], links[1:][rng.random((2, 3)) < zeros] = -np.inf, -np.inf
        data = lhx.sequences(scores, lengths=LENGTHS)
        totals, marginals, best, pairs, spread = [], [], [], 0, 0
        for own in filter(len, data):
            paths = np.array(list(itertools.product(range(3), repeat=len(own))))
            path_scores = own[np.arange(len(own)), paths].sum(axis=1) + links[paths[:, :-1], paths[:, 1:]].sum(axis=1)
            shares, uses = scipy.special.softmax(path_scores), np.eye(9)[3 * paths[:, :-1] + paths[:, 1:]].sum(axis=1)
            totals.append(scipy.special.logsumexp(path_scores))
            marginals += list(np.einsum("p,ptk->tk", shares, np.eye(3)[paths]))
            best += list(paths[np.argmax(path_scores)])
            pairs, spread = pairs + shares @ uses, spread + np.cov(uses.T, aweights=shares, bias=True)
        expected = np.insert(totals, 2, 0), marginals, best, marginals, pairs, marginals, pairs, spread
        close(flat(recursions(scores, links, data.holding(None))), flat(expected), 1e-10)


def test_h():
    data = lhx.sequences([[0, 1, 0], [1], [0, np.nan, 0]])
    close(H(H_PARAMS, data), [-2.217050, -0.967584, np.log(0.3837)])
    assert H.decode(H_PARAMS, data).tolist() == [[0, 1, 0], [1], [0, 0, 0]]
    assert [part.shape for part in H.posterior(H_PARAMS, data)] == [(3, 2), (1, 2), (3, 2)]
    close(np.exp(H(H_PARAMS, lhx.sequences([[0, 1, 0]], [[0, 1, 0]]))), 0.046656, 1e-12)


def test_an_impossible_sequence_spoils_no_other():
    model, params = with_tables([1.0, 0], [[0.5, 0.5], [0, 1]], np.eye(2))
    data = lhx.sequences([[0, 1], [0, 1, 0], [0, 0]])
    close(model(params, data), [np.log(0.5), -np.inf, np.log(0.5)])
    with pytest.warns(lhx.FitWarning, match="1 of 3 sequences, first at row 1"):
        assert model.decode(params, data).tolist() == [[0, 1], [-1, -1, -1], [0, 0]]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_million_steps_among_many_short_sequences(dtype):
    """Padded, these would be 10¹¹ steps. With equal rows of transitions, the steps are a mixture."""
    x = np.random.default_rng(0).integers(2, size=1_100_000)
    model, params = with_tables([0.6, 0.4], [[0.6, 0.4]] * 2, [[0.9, 0.1], [0.2, 0.8]])
    data, params = lhx.sequences(x, lengths=[1_000_000] + [1] * 100_000), jax.tree.map(dtype, params)
    rows, posterior = jax.jit(lambda *both: (model(*both), model.posterior(*both).steps))(params, data)
    exact = np.log([0.62, 0.38])[x]
    close(rows, [exact[:1_000_000].sum(), *exact[1_000_000:]], 0, 1e3 * np.finfo(dtype).eps)
    close(posterior[:, 0], np.array([0.54 / 0.62, 0.06 / 0.38])[x], 10 * np.finfo(dtype).eps)


def test_a_zero_transition_stays_zero_and_missing_steps_keep_baum_welch():
    model = lhx.HMM(lhx.MultivariateGaussian(), 2, missing=True)
    density = model.density.Params(np.array([[0.0, 0], [2, 1]]), np.stack([np.eye(2)] * 2))
    truth = model.Params(np.array([0.7, 0.3]), np.array([[0.8, 0.2], [0, 1]]), density)
    data = jax.jit(lambda key: model.sample(truth, key, [8] * 60))(jax.random.key(0))
    data = data.holding(np.where(np.arange(480)[:, None] % 7 == 3, np.nan, data.steps))
    result = lhx.fit(model, truth, data, method="em")
    assert status(result) == "CONVERGED" and result.params.transition[1].tolist() == [0, 1]
    assert (result.n_free, result.n_obs) == (12, 480)
    assert (np.abs(flat(result.params) - flat(truth)) <= 4 * flat(result.stderr)).all()
    slopes = jax.jit(jax.grad(lambda params: model(params, data).sum()))(result.params)
    chex.assert_tree_all_finite(slopes)
    close(slopes.density.mean, np.zeros((2, 2)), 1e-8)
    assert all((np.diff(path) >= 0).all() for path in model.decode(result.params, data))


def test_given_the_states_the_closed_form_counts_and_is_the_gradient_optimum():
    data = lhx.sequences([[0, 1, 0, 2], [2, 2]], [[0, 0, 0, 1], [1, 1]])
    check = lhx.check_mle(lhx.HMM(lhx.Categorical(), 2, smoothing=1), data, [1, 2])
    assert check.ok
    close(flat(check.closed_form.params[:2]), [2 / 5, 3 / 5, 3 / 5, 2 / 5, 1 / 4, 3 / 4], 1e-12)


def test_a_ragged_batch_and_a_state_that_gets_no_weight():
    model, rng = lhx.HMM(lhx.Poisson(), 2), np.random.default_rng(0)
    series = [rng.poisson(np.repeat(np.tile([3, 15], 4), 8)[:length]) for length in (64, 40, 30, 50)]
    sets = [lhx.sequences(series[:1]), lhx.sequences(series[1:]), lhx.sequences([np.full(30, 3)])]
    start = model.init(sets[0])
    starts = jax.tree.map(lambda leaf: np.stack([leaf] * 3), start)
    starts.density.rate[2, 1] = 5000
    data, weights = lhx.pad(sets)
    with pytest.warns(lhx.FitWarning, match="SINGULAR.*fewer states"):
        batch = lhx.fit_batch(model, starts, data, weights=weights, over=("data", "params"))
    assert [status(member) for member in batch] == ["AT_BOUND", "AT_BOUND", "SINGULAR"]
    assert batch.n_obs.tolist() == [64, 120, 30] and batch[2].flagged.density.rate.ravel().tolist() == [False, True]
    chex.assert_tree_all_finite(batch.params)
    close(batch.loglik[1], model(batch[1].params, sets[1]).sum(), 1e-9)


def test_earthquakes(data_folder):
    criteria = [lhx.fit(lhx.Poisson(), None, published(data_folder, "earthquakes_hmm2")[1]["count"]).bic]
    for size in (2, 3):
        entry, frame = published(data_folder, f"earthquakes_hmm{size}")
        model, data, known = lhx.HMM(lhx.Poisson(), size), lhx.sequences([frame["count"]]), entry["recomputed"]
        given = entry["em_start"]
        density = lhx.Poisson().init([1])._replace(rate=np.c_[given["rates"]])
        start = model.Params(given["start_probabilities"], given["transition"], density)
        for steps, loss in enumerate(entry["published"]["neg_loglik_after_0_1_2_em_steps"]):
            with pytest.warns(lhx.FitWarning, match="MAX_STEPS"):
                close(-lhx.fit(model, start, data, tol=0, max_steps=steps).loglik, loss, 5e-6)
        result = lhx.fit(model, start, data)
        assert status(result) == "AT_BOUND" and result.flagged.start.all()
        close(flat(result.params), flat([known[name] for name in ("start_probabilities", "transition", "rates")]), 5e-6)
        close(-result.loglik, known["neg_loglik"])
        assert np.isfinite(result.stderr.density.rate).all()
        criteria.append(result.bic)
    assert np.argmin(criteria) + 1 == 2


def test_boxes_and_balls(data_folder):
    (entry,) = published(data_folder, "lihang_hmm")
    given, known = entry["inputs"], entry["recomputed"]
    model, params = with_tables(given["start_probabilities"], given["transition"], given["emission"])
    data = lhx.sequences([given["observations"]])
    path = model.decode(params, data)[0]
    assert (path + 1).tolist() == known["viterbi_path"]
    close(np.exp(model(params, data)), known["probability"], 1e-12)
    close(np.exp(model(params, lhx.sequences([given["observations"]], [path]))), known["viterbi_probability"], 1e-12)
    close(model.posterior(params, data)[0], known["state_posteriors"], 1e-9)


@pytest.mark.parametrize("density", [lhx.Poisson(), lhx.Categorical(), lhx.Gaussian()])
def test_an_hmms_twin_has_its_posterior_over_paths(density):
    rng = np.random.default_rng(0)
    model = lhx.HMM(density, 3, allowed=~np.eye(3, k=2, dtype=bool))
    data = lhx.sequences(rng.integers(4, size=(5, 8, 2)), np.tile([0, 0, 1, 2, 2, 0, 1, 1], (5, 1)))
    params = jax.jit(lambda: model.init(data))()
    crf, twin = lhx.twin(model, params)
    hidden = data.holding(data.steps)
    close(crf(twin, data), model(params, data) - model(params, hidden), 1e-10)
    close(crf.posterior(twin, hidden).steps, model.posterior(params, hidden).steps, 1e-10)
    close([twin.transition.sum(), twin.start.sum(), np.abs(twin.coef.sum(axis=0)).max()], [0, 0, 0], 1e-12)


def test_a_crf_never_takes_a_forbidden_transition():
    model = lhx.CRF(2, allowed=[[1, 0], [1, 1]])
    data = lhx.sequences([np.array([[1000.0, 0], [0, 900]])])
    params = model.init(data)._replace(coef=np.array([[1.0, -1], [-1, 1]]))
    assert model.decode(params, data).tolist() == [[0, 0]]
    close(model.posterior(params, data)[0], [[1, 0], [1, 0]], 1e-12)
    with pytest.raises(ValueError, match="from 0 to 1 at sequence 0, step 1"):
        lhx.fit(model, None, data.holding(data.steps, np.array([0, 1])))


def test_sparse_inputs_and_a_feature_function_give_one_crf():
    rng = np.random.default_rng(0)
    codes = [rng.integers(4, size=length) for length in rng.integers(1, 6, 20)]
    labels, ridge = [(part + (rng.random(len(part)) < 0.2)) % 3 for part in codes], lhx.ridge(1.0)
    sparse = lhx.sequences([scipy.sparse.csr_array(np.eye(4)[part]) for part in codes], labels)
    by_function = lhx.fit(lhx.CRF(3, lambda code: jnp.eye(4)[code], penalty=ridge), None, lhx.sequences(codes, labels))
    close(flat(lhx.fit(lhx.CRF(3, penalty=ridge), None, sparse).params), flat(by_function.params), 1e-9)


def test_frames_lend_their_names_in_any_order():
    frame = pd.DataFrame({"wet": [1, 0, 1, 1], "heat": [3.0, 9, 4, 7]})
    model = lhx.HMM(lhx.Columns([("heat", lhx.Gaussian()), ("wet", lhx.Bernoulli())]), 2, smoothing=1)
    result = lhx.fit(model, None, lhx.sequences([frame], [[0, 1, 0, 1]]))
    close(result.params.density[0].mean, [3.5, 8])
    assert "density[0].mean[0,heat]" in result.names


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lhx.sequences([0, 1, 0]), r"pass \[x\]"),
        (lambda: lhx.sequences([]), "no steps"),
        (lambda: lhx.sequences([[0, 1], [[0, 1]]]), "Sequence 1 of inputs has other columns"),
        (lambda: lhx.sequences([[0, 1], [1]], [[0, 1], [1, 0]]), "Sequence 1 has 1 steps but 2 labels"),
        (lambda: lhx.sequences([[0]], [["NOUN"]]), "text 'NOUN'"),
        (lambda: lhx.sequences([0, 1], lengths=[3]), "sums to 3"),
        (lambda: lhx.fit(H, None, [0, 1, 0]), "lhx.sequences"),
        (lambda: lhx.fit(lhx.HMM(lhx.Poisson(), 2), None, lhx.sequences([[1], [2, -1]])), "sequence 1, step 1"),
        (lambda: lhx.fit(H, None, lhx.sequences([[0, 1]], [[0, 2]])), "labels holds 2 at sequence 0, step 1"),
        (lambda: H.decode(H_PARAMS, lhx.sequences([[0, 2]])), "2 at sequence 0, step 1"),
        (lambda: lhx.fit(lhx.CRF(2), None, lhx.sequences([[0, 1]])), "list_of_labels"),
        (lambda: lhx.CRF(2, allowed=[True, False]), r"shape \(2, 2\)"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("reverse", [False, True])
def test_the_associative_scan_equals_the_loop(reverse):
    rng = np.random.default_rng(0)
    evidence, matrix = np.exp(-rng.exponential(30, (3000, 3))), rng.random((3, 3)) ** 8
    evidence /= evidence.max(axis=1, keepdims=True)
    resets = np.isin(np.arange(3000), [0, 1, 1500, 1510, 2999])
    spoilt = np.where(np.arange(3000)[:, None] == 1505, np.nan, evidence)

    def messages_and_slopes(scan):
        slopes = jax.grad(lambda matrix: jnp.log(scan(evidence, matrix, resets, reverse)).sum())(matrix)
        return scan(spoilt, matrix, resets, reverse), slopes

    found = jax.jit(messages_and_slopes, static_argnums=0)(chain._by_prefix_products)
    for own, expected in zip(found, messages_and_slopes(chain._step_by_step), strict=True):
        np.testing.assert_allclose(own, expected, rtol=1e-9)
    assert 0 < np.isnan(found[0][:, 0]).sum() < 10
