"""Small inverses, alone and on the lanes of a batch, against LAPACK."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from likelihax.support.execution.control import on_host
from likelihax.support.numerics.linalg import invert
from tests.cases import close


def definite(size, *batch):
    roots = np.random.default_rng(size).normal(size=(*batch, size, 3 * size))
    return roots @ roots.mT


@pytest.mark.parametrize("size", [1, 2, 9, 24, 25])
def test_an_inverse_and_its_pivots_in_every_way(size):
    matrices = definite(size, 2, 3)
    expected = np.linalg.inv(matrices), np.diagonal(np.linalg.cholesky(matrices), 0, -2, -1) ** 2
    with on_host(np.float64):
        from_numpy = invert(matrices[0, 0])
    ways = [(from_numpy, (0, 0)), (invert(matrices[0, 0]), (0, 0)), (jax.vmap(invert)(matrices[0]), 0)]
    for found, index in [*ways, (jax.vmap(jax.vmap(invert))(matrices), ...)]:
        close(found.matrix, expected[0][index], 1e-13)
        close(found.pivots, expected[1][index], 0, 1e-12)


def test_a_bad_matrix_spoils_no_other_in_its_batch():
    matrices = np.stack([np.full((2, 2), np.nan), np.ones((2, 2)), [[1, 2], [2, 1]], [[2, 0], [0, 4]]])
    found = jax.vmap(invert)(matrices)
    assert np.all(found.pivots > 0, axis=1).tolist() == [False, False, False, True]
    close(found.matrix[3], [[0.5, 0], [0, 0.25]], 1e-15)


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev, jax.hessian])
def test_a_batch_of_inverses_has_derivatives_in_both_modes(differentiate):
    def of(inverse):
        return differentiate(lambda ridge: jax.vmap(inverse)(definite(3, 4) + ridge * jnp.eye(3)))(0.5)

    close(of(lambda matrix: invert(matrix).matrix), of(jnp.linalg.inv), 1e-12)
