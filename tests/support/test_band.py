"""Patterns, orderings, colours and band factors, against dense linear algebra."""

import jax
import numpy as np
import pytest
import scipy

from likelihax.linalg import ordering, pattern
from likelihax.linalg.band import log_determinant


def chain(size, lags=(1,)):
    return sum(scipy.sparse.eye_array(size, k=lag) for lag in lags)


def with_hubs(graph, *hubs):
    graph = graph.tolil()
    graph[hubs, :] = 1
    return graph


def shuffled(graph):
    order = np.random.default_rng(0).permutation(graph.shape[0])
    return graph.tocsr()[order][:, order]


def crossed(many, few, each):
    rng, size = np.random.default_rng(0), many + few
    pairs = np.repeat(np.arange(many), each), many + rng.integers(0, few, many * each)
    return scipy.sparse.coo_array((np.ones(many * each), pairs), (size, size))


def pairs_of(graph):
    return scipy.sparse.tril((graph + graph.T).tocsr(), -1, "csr").nonzero()


SMALL = {  # with the width of the blocks, and of the border
    "diagonal": (chain(5, [0]), 1, 0),
    "shuffled chain": (shuffled(chain(30)), 1, 0),
    "padded blocks": (chain(31, [1, 3]), 3, 0),
    "chain with hubs": (with_hubs(chain(40), 3, 20), 1, 2),
    "lattice": (scipy.sparse.kronsum(chain(7), chain(7)), 13, 0),
    "crossed": (crossed(60, 6, 3), 1, 6),
    "dense": (chain(7, range(7)), 7, 0),
}


@pytest.mark.parametrize("name", SMALL)
def test_a_band_gives_what_the_dense_matrix_does(name):
    (graph, width, border), rng = SMALL[name], np.random.default_rng(1)
    size, (rows, columns) = graph.shape[0], pairs_of(graph)
    band = ordering.band_of(size, rows, columns, [np.arange(60, 66)])
    assert (band.width, band.border) == (width, border)
    places = np.append(np.arange(size), rows), np.append(np.arange(size), columns)

    def dense(entries):
        matrix = np.zeros((size, size))
        matrix[places] = matrix[places[::-1]] = entries
        return matrix

    entries, change, target = (rng.normal(size=count) for count in (len(places[0]), len(places[0]), size))
    entries[:size] = np.abs(dense(entries)).sum(axis=1) + 0.1
    matrix = dense(entries)
    inverse = np.linalg.inv(matrix)

    @jax.jit
    def everything(entries):
        factor = band.factor(entries)
        (logdet, slopes), (_, bends) = jax.jvp(jax.value_and_grad(log_determinant, 1), (band, entries), (still, change))
        return logdet, slopes / band.copies, bends / band.copies, factor.solve(target), factor.correlated(np.eye(size))

    still = jax.tree.map(lambda leaf: np.zeros(leaf.shape, jax.dtypes.float0), band)
    logdet, slopes, bends, solved, draws = everything(entries)
    np.testing.assert_allclose(logdet, np.linalg.slogdet(matrix)[1], rtol=1e-12)
    np.testing.assert_allclose(slopes, inverse[places], atol=1e-12)
    np.testing.assert_allclose(bends, -(inverse @ dense(change) @ inverse)[places], atol=1e-11)
    np.testing.assert_allclose(solved, inverse @ target, atol=1e-12)
    np.testing.assert_allclose(draws @ draws.T, inverse, atol=1e-12)
    colours, sources = ordering.colouring(band)
    np.testing.assert_array_equal(
        ((colours == np.arange(colours.max() + 1)[:, None]) @ matrix).ravel()[sources], entries
    )


def test_a_lattice_needs_few_colours_whatever_its_width():
    band = ordering.band_of(1600, *pairs_of(scipy.sparse.kronsum(chain(40), chain(40))))
    assert band.width == 40 and ordering.colouring(band)[0].max() < 8


def reach_of(graph, questions):
    graph = (graph + graph.T + scipy.sparse.eye_array(graph.shape[0])).tocsr()

    def reach(buckets):
        questions.append(1)
        return ((graph @ (buckets[:, None] == np.arange(32)) > 0) @ 2 ** np.arange(32)).astype(np.uint32)

    return reach


LARGE = {  # with the most questions, each of 32 buckets
    "chain": (chain(20_000), 16),
    "shuffled lattice": (shuffled(scipy.sparse.kronsum(chain(60), chain(60))), 20),
    "hubs": (with_hubs(chain(3000, [1, 12]), 0, 7, 2999), 20),
    "crossed": (crossed(3000, 40, 3), 20),
    "one busy corner": (scipy.sparse.block_diag([chain(4000), chain(600, range(12))]), 50),
    "dense": (chain(200, range(200)), 8),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_pattern_is_found_exactly_and_in_few_questions(name):
    (graph, most), questions = LARGE[name], []
    np.testing.assert_array_equal(pattern.find_pattern(reach_of(graph, questions), graph.shape[0]), pairs_of(graph))
    assert len(questions) <= most


def test_a_pattern_that_would_fill_is_refused_with_its_size():
    with pytest.raises(ValueError, match=r"90,000 latent variables .* 54,000,000 numbers .* limit is 33,554,432"):
        ordering.band_of(90_000, *pairs_of(scipy.sparse.kronsum(chain(300), chain(300))))
    with pytest.raises(ValueError, match="10,000,000,000 numbers"):
        pattern.find_pattern(lambda buckets: np.full(len(buckets), 2**32 - 1, np.uint32), 100_000)
