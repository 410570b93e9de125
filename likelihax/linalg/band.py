"""A sparse symmetric matrix as a band with a dense border: its Cholesky factor, and what follows from that.

The band is cut into square blocks as wide as itself, so it is block tridiagonal, and each recursion is one `lax.scan`.
A matrix is given by its *entries*: the diagonal, and then one number for each pair in `Band.rows` and `Band.columns`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.support.numerics.linalg import cholesky, epsilon, matmul
from likelihax.support.trees import node, static

# Up to this width a block's arithmetic is written out, which fuses into one loop. Wider ones go to LAPACK.
WIDEST_WRITTEN_OUT = 4


def _product(left: Array, right: Array) -> Array:
    """`left @ right`, written out for narrow blocks."""
    if not 0 < left.shape[-1] <= WIDEST_WRITTEN_OUT:
        return matmul(left, right)
    return functools.reduce(jnp.add, (left[..., k, None] * right[..., k, None, :] for k in range(left.shape[-1])))


@jax.custom_jvp
def whitening(matrix: Array) -> Array:
    """L⁻¹, where the matrix is LL'. It holds NaN unless the matrix is positive definite."""
    size = len(matrix)
    if size > WIDEST_WRITTEN_OUT:
        return cholesky(matrix)[1]
    inverse, place = jnp.eye(size, dtype=matrix.dtype), np.arange(size)[:, None]
    for k in range(size):
        scale = jax.lax.rsqrt(matrix[k, k])
        column, row = matrix[:, k, None] * scale, inverse[k] * scale
        inverse = jnp.where(place == k, row, jnp.where(place > k, inverse - column * row, inverse))
        matrix = matrix - column * column.T
    return inverse


@whitening.defjvp
def _whitening_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return (root := whitening(*primals)), _change_of_whitening(root, *tangents)


def _change_of_whitening(root: Array, change: Array) -> Array:
    """The derivative of `root` = L⁻¹ along a symmetric `change` of the matrix LL'."""
    halved = (np.tri(root.shape[-1]) - np.eye(root.shape[-1]) / 2).astype(root.dtype)
    return -_product(_product(_product(root, change), root.mT) * halved, root)


@node
class Band:
    """Where the entries lie. The variables take `places` in the blocks, which are padded, and then in the border."""

    rows: Any
    columns: Any
    places: Any
    slots: Any  # each entry's index in the `_shapes`, flattened and joined. Only lower triangles are stored.
    n_blocks: int = static()
    width: int = static()
    border: int = static()

    @classmethod
    def of(cls, rows: np.ndarray, columns: np.ndarray, ranks: np.ndarray, width: int, border: int) -> "Band":
        """The band for these pairs, with the variables in the order of their `ranks`. The last `border` are dense."""
        size = len(ranks)
        n_blocks = -(-(size - border) // width)
        length = n_blocks * width
        places = np.where(ranks < size - border, ranks, ranks + length - (size - border))
        ends = np.append(places, places[rows]), np.append(places, places[columns])
        low, high = np.minimum(*ends), np.maximum(*ends)
        in_blocks = high * width + low % width + (high // width != low // width) * length * width
        in_border = 2 * length * width + np.where(low < length, low, high) * border
        slots = np.where(high < length, in_blocks, in_border + np.where(low < length, high, low) - length)
        rows, columns, places, slots = (part.astype(np.int32) for part in (rows, columns, places, slots))
        return cls(rows, columns, places, slots, n_blocks, width, border)

    @property
    def size(self) -> int:
        return self.places.shape[0]

    @property
    def length(self) -> int:
        """The number of places in the blocks, with their padding."""
        return self.n_blocks * self.width

    @property
    def ranks(self) -> Any:
        """The places, without the padding."""
        return self.places - (self.places >= self.length) * (self.length + self.border - self.size)

    @property
    def copies(self) -> Array:
        """How often each entry stands in the matrix."""
        return jnp.where(jnp.arange(self.slots.shape[0]) < self.size, 1, 2)

    @property
    def _shapes(self) -> list[tuple[int, ...]]:
        """The shapes of the diagonal blocks, those to their left, the border's columns beside them, and the corner."""
        blocks = self.n_blocks, self.width
        return [(*blocks, self.width), (*blocks, self.width), (*blocks, self.border), (self.border, self.border)]

    @property
    def n_stored(self) -> int:
        return sum(int(np.prod(shape)) for shape in self._shapes)

    def quadratic(self, entries: Array, vector: Array) -> Array:
        """The quadratic form v'Av."""
        products = jnp.concatenate([vector**2, 2 * vector[self.rows] * vector[self.columns]])
        return jnp.sum(entries * products)

    def off_diagonal_sums(self, entries: Array) -> Array:
        """The sum of each row's absolute values off the diagonal."""
        sizes = jnp.abs(entries[self.size :])
        return jnp.zeros(self.size, entries.dtype).at[self.rows].add(sizes).at[self.columns].add(sizes)

    def factor(self, entries: Array) -> "Factor":
        """The block Cholesky factorisation of the matrix with these entries."""
        stored = jnp.zeros(self.n_stored, entries.dtype).at[self.slots].set(entries, unique_indices=True)
        parts = jnp.split(stored, np.cumsum([np.prod(shape) for shape in self._shapes[:-1]]))
        diagonal, left, beside, corner = map(jnp.reshape, parts, self._shapes)
        is_padding = np.arange(self.width) >= self.size - self.border - (self.n_blocks - 1) * self.width
        diagonal = _mirrored(diagonal)
        if is_padding.any():
            diagonal = diagonal.at[-1].add(np.diag(is_padding).astype(entries.dtype))

        factor = Factor(self, *_eliminated(diagonal, left), beside, corner, entries[: self.size])
        if not self.border:
            return factor
        solved = factor.solve_band(beside)
        schur = _mirrored(corner) - matmul(beside.reshape(-1, self.border).T, solved.reshape(-1, self.border))
        return factor._replace(beside=solved, corner=whitening(schur))


@jax.custom_jvp
def _eliminated(diagonal: Array, left: Array) -> tuple[Array, Array, Array]:
    """For each block: the `whitening` of its Schur complement S, S⁻¹, and its gain: the left block over the last S."""

    def eliminate(last_root: Array, blocks: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        block, left_block = blocks
        link = _product(left_block, last_root.T)
        root = whitening(block - _product(link, link.T))
        return root, (root, _product(link, last_root))

    roots, gains = jax.lax.scan(eliminate, jnp.zeros_like(diagonal[0]), (diagonal, left))[1]
    return roots, _product(roots.mT, roots), gains


@_eliminated.defjvp
def _eliminated_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Any, Any]:
    """A linear recursion, with half the products that differentiating the factorisation would take."""
    roots, inverses, gains = outputs = _eliminated(*primals)

    def advance(last_d_schur: Array, blocks: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        gain, d_diagonal, d_left = blocks
        carried = _product(gain, last_d_schur)
        half = _product(d_left - carried / 2, gain.T)
        return (d_schur := d_diagonal - half - half.T), (d_schur, d_left - carried)

    d_schur, unscaled = jax.lax.scan(advance, jnp.zeros_like(roots[0]), (gains, *tangents))[1]
    d_inverses = -_product(_product(inverses, d_schur), inverses)
    return outputs, (_change_of_whitening(roots, d_schur), d_inverses, _product(unscaled, jnp.roll(inverses, 1, 0)))


def _mirrored(lower: Array) -> Array:
    """The symmetric matrices with these lower triangles."""
    return lower + jnp.tril(lower, -1).mT if lower.shape[-1] > 1 else lower


class Factor(NamedTuple):
    """The band is (I + G)·S·(I + G)', where S is block diagonal and G has the `gains` just below its diagonal."""

    band: Band
    roots: Array  # the `whitening` of each block of S
    inverses: Array  # of those blocks
    gains: Array
    beside: Array  # the band's inverse times the border's columns
    corner: Array  # the `whitening` of the border's Schur complement
    diagonal: Array  # of the matrix

    @property
    def log_determinant(self) -> Array:
        """NaN unless the matrix is positive definite by more than rounding, which grows along the recursion."""
        roots = jnp.append(jnp.diagonal(self.roots, 0, 1, 2), jnp.diagonal(self.corner))[self.band.places]
        is_definite = roots**2 * self.diagonal * epsilon(roots) * self.band.size**0.5 < 1 / 8
        return -2 * jnp.sum(jnp.log(jnp.where(is_definite, roots, np.nan)))

    def _backward(self, blocks: Array) -> Array:
        """(I + G)'⁻¹ times (blocks, width, k), by back substitution."""

        def substitute(passed: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            gain, target = row
            solved = target - passed
            return _product(gain.T, solved), solved

        return jax.lax.scan(substitute, jnp.zeros_like(blocks[0]), (self.gains, blocks), reverse=True)[1]

    def solve_band(self, blocks: Array) -> Array:
        """The inverse of the band alone, times (blocks, width, k)."""

        def substitute(before: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            gain, target = row
            solved = target - _product(gain, before)
            return solved, solved

        forward = jax.lax.scan(substitute, jnp.zeros_like(blocks[0]), (self.gains, blocks))[1]
        return self._backward(_product(self.inverses, forward))

    def _joined(self, blocks: Array, whitened_border: Array) -> Array:
        """(size, k) in the variables' order: the border's solution, and the band's less what that takes from it."""
        border = _product(self.corner.T, whitened_border) if self.band.border else whitened_border
        blocks = blocks - _product(self.beside, border) if self.band.border else blocks
        return jnp.concatenate([blocks.reshape(-1, blocks.shape[-1]), border])[self.band.places]

    def solve(self, target: Array) -> Array:
        """A⁻¹ times a vector."""
        band = self.band
        placed = jnp.zeros(band.length + band.border, target.dtype).at[band.places].set(target, unique_indices=True)
        blocks, border = placed[: band.length].reshape(band.n_blocks, band.width, 1), placed[band.length :, None]
        if band.border:
            border = _product(self.corner, border - jnp.sum(self.beside * blocks, axis=(0, 1))[:, None])
        return self._joined(self.solve_band(blocks), border)[:, 0]

    def correlated(self, normals: Array) -> Array:
        """Draws whose covariance is A⁻¹, from (size, k) independent standard normals. Their rows go by `ranks`."""
        band, inside = self.band, self.band.size - self.band.border
        blocks = jnp.pad(normals[:inside], ((0, band.length - inside), (0, 0))).reshape(band.n_blocks, band.width, -1)
        return self._joined(self._backward(_product(self.roots.mT, blocks)), normals[inside:])

    def inverse_entries(self) -> Array:
        """The entries of A⁻¹ where A has any, by Takahashi's recursion from the last block to the first."""

        def invert(passed: Array, row: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
            inverse, gain_transposed = row
            block = inverse + passed
            pushed = _product(gain_transposed, block)
            return _product(pushed, gain_transposed.T), (block, -pushed)

        nothing = jnp.zeros_like(self.gains[0])
        # The gains are transposed first, since XLA takes four times as long over A'B as over AB'.
        diagonal, above = jax.lax.scan(invert, nothing, (self.inverses, self.gains.mT), reverse=True)[1]
        left, beside, corner = above.mT, self.beside, self.corner
        if self.band.border:
            border_root = _product(beside, corner.T)
            diagonal += _product(border_root, border_root.mT)
            left += _product(border_root, jnp.roll(border_root, 1, 0).mT)
            beside, corner = -_product(border_root, corner), _product(corner.T, corner)
        return jnp.concatenate([part.ravel() for part in (diagonal, left, beside, corner)])[self.band.slots]


@jax.custom_jvp
def log_determinant(band: Band, entries: Array) -> Array:
    """log det A. Its derivative needs only the inverse's entries on the pattern, and no reverse pass."""
    return band.factor(entries).log_determinant


@log_determinant.defjvp
def _log_determinant_jvp(primals: tuple[Band, Array], tangents: tuple[Any, Array]) -> tuple[Array, Array]:
    band, entries = primals
    factor = band.factor(entries)
    return factor.log_determinant, jnp.sum(band.copies * factor.inverse_entries() * tangents[1])
