"""A mixed fit's random effects: their covariances, their conditional modes, and what they add to each row."""

import itertools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
import scipy

from likelihax.frames.after.cases import Cases
from likelihax.frames.after.levels import cells_of, modes_at, with_offsets
from likelihax.frames.after.working import fitted_rows, fixed_parameters
from likelihax.frames.design.design import Design
from likelihax.frames.design.random_terms import RandomTerm, effects_of
from likelihax.frames.record import FitRecord, Modes, once_for_each
from likelihax.linalg.cross_block import cross_block_of
from likelihax.linalg.effects import Effects
from likelihax.models.regression.mixed.conditional import Conditional
from likelihax.models.regression.mixed.laplace import Laplace
from likelihax.models.regression.mixed.mixed import Mixed, random_of
from likelihax.support.display.group_labels import with_groups
from likelihax.support.execution.control import in_numpy, off_host, on_host, without_compiling
from likelihax.support.execution.draws import open_uniforms
from likelihax.support.execution.tracing import has_user_code
from likelihax.support.extras import optional
from likelihax.support.inputs.frames import numbered
from likelihax.support.inputs.settings import as_key
from likelihax.support.numerics.links import LINKS, Parameter

if TYPE_CHECKING:
    import pandas


_AT_ZERO = "pass random=False to set the random effects to 0"


def require_mixed(fitted: FitRecord, caller: str) -> Mixed:
    if fitted._mixed is None:
        raise ValueError(f'{caller} needs a random term in the formula, as in "y ~ x + (1 | g)".')
    return fitted._mixed


def cholesky_factors(fitted: FitRecord) -> np.ndarray:
    """(fits, slots, slots): the Cholesky factor of the effects' covariance. A slot is a random term's column."""
    random = np.asarray(random_of(fitted.result.params), float)
    return without_compiling(require_mixed(fitted, "random_cov").factor, random.reshape(-1, random.shape[-1]))


def _slots(terms: list[RandomTerm]) -> list[slice]:
    """The slots of each term."""
    return list(itertools.starmap(slice, itertools.pairwise(np.cumsum([0, *(len(term.columns) for term in terms)]))))


def covariances(fitted: FitRecord) -> dict[str, np.ndarray]:
    """The covariance matrix of each grouping factor's effects."""
    factors, terms = cholesky_factors(fitted), fitted._design.randoms
    cov, groups = factors @ factors.mT, np.array([term.group for term in terms for _ in term.columns])
    slots_of_group = {term.group: np.flatnonzero(groups == term.group) for term in terms}
    return {
        name: cov[:, slots[:, None], slots].reshape(*fitted.result.status.shape, len(slots), -1)
        for name, slots in slots_of_group.items()
    }


def loadings_of(factors: np.ndarray, z: np.ndarray, members: np.ndarray) -> np.ndarray:
    """(slots, n): Λ'z, by which each row's standard normal effects are multiplied."""
    if len(factors) == 1:
        return factors[0].T @ z
    return np.sum([factors[members, slot].T * column for slot, column in enumerate(z)], axis=0)


@once_for_each
def all_effects(fitted: FitRecord) -> Effects:
    """The random effects of all the fitted rows.

    With `by=` the groups share no effect, so they are one problem in which each row has its own parameters.
    """
    kept = fitted._kept("random_effects")
    return effects_of(fitted._design.randoms, kept.rows.random, kept.weights, members=kept.members)


class AtModes(NamedTuple):
    """The effects' conditional modes and covariances in each fitted row, and the family's parameters at them."""

    effects: np.ndarray  # (slots, n): the standard normal ones
    cov: np.ndarray  # (slots, slots, n)
    parameters: tuple[Parameter, ...]  # the family's


@once_for_each
def conditional_modes(fitted: FitRecord) -> AtModes:
    """The modes of the standardised effects, given the responses and the estimates."""
    model, effects = require_mixed(fitted, "random_effects"), all_effects(fitted)
    links = [LINKS[link] for link in model.fixed._links.values()]

    def at_mode(etas: Any, loadings: Any, effects: Any, rows: Any) -> tuple[Any, ...]:
        parameters = tuple(map(Parameter, links, etas))
        at = Laplace(
            Conditional(model.fixed, rows, parameters, loadings, model.targets, effects, cross_block_of(effects))
        )
        return at.at_rows, at.precision.covariances, [parameter.eta for parameter in at.parameters]

    loadings = loadings_of(cholesky_factors(fitted), np.asarray(effects.z), fitted._kept("").members)
    with on_host(float):
        etas = [parameter.eta for parameter in fixed_parameters(fitted)]
        given = etas, loadings, effects, fitted_rows(fitted)
        found = None if has_user_code(model) else at_mode(*given)
    with off_host():
        modes, cov, etas = found or in_numpy(jax.jit(at_mode)(*given))
    return AtModes(modes, cov, tuple(map(Parameter, links, etas)))


@once_for_each
def random_modes(fitted: FitRecord) -> list[Modes]:
    """For each term, the effects of its levels in their own units."""
    if fitted._saved_modes:
        return fitted._saved_modes
    (modes, cov, _), factors = conditional_modes(fitted), cholesky_factors(fitted)
    kept, terms = fitted._kept("random_effects"), fitted._design.randoms
    tables = []
    for slots, term_rows in zip(_slots(terms), kept.rows.random, strict=True):
        cells = np.column_stack([kept.members, term_rows.codes])
        firsts = np.unique(numbered(cells), return_index=True)[1]
        factor = factors[kept.members[firsts]][:, slots, slots]
        variances = np.einsum("nkl,lmn,nkm->nk", factor, cov[slots, slots][..., firsts], factor)
        tables.append(Modes(cells[firsts], np.einsum("nkl,ln->nk", factor, modes[slots, firsts]), np.sqrt(variances)))
    return tables


def table(fitted: FitRecord) -> "pandas.DataFrame":
    """The table of `FrameFit.random_effects`."""
    require_mixed(fitted, "random_effects")
    pandas, design, parts = optional("pandas"), fitted._design, []
    for term, modes in zip(design.randoms, random_modes(fitted), strict=True):
        keys = [
            [levels[code] for code in codes]
            for levels, codes in zip(design.levels_of(term.keys), modes.cells.T[1:], strict=True)
        ]
        levels = keys[0] if len(keys) == 1 else [":".join(map(str, key)) for key in zip(*keys, strict=True)]
        for column, name in enumerate(term.columns):
            figures = {"estimate": modes.estimate[:, column], "stderr": modes.stderr[:, column]}
            parts.append(
                pandas.DataFrame({"group": term.group, "level": levels, "term": name, **figures}, modes.cells[:, 0])
            )
    whole = pandas.concat(parts).sort_index(kind="stable")
    return with_groups(whole.reset_index(drop=True), fitted._grouping, whole.index)


def columns_at(fitted: FitRecord, cases: Cases) -> np.ndarray:
    """(n, slots): the columns of the random terms."""
    if cases.are_new:
        return np.hstack([z.values for z in fitted._design.new_random_columns(cases.frame, cases.positions)])
    rows = fitted._kept("This").rows
    return np.hstack([term.z.values for term in rows.random])[np.searchsorted(rows.positions, cases.positions)]


def with_effects(design: Design, inputs: tuple[Any, ...], by_slot: np.ndarray) -> tuple[Any, ...]:
    """The inputs, with what each slot adds to each row, (n, slots), in the offset of its predictor."""
    added = dict[str | None, Any]()
    for term, slots in zip(design.randoms, _slots(design.randoms), strict=True):
        added[term.predictor.parameter] = added.get(term.predictor.parameter, 0) + by_slot[:, slots].sum(axis=1)
    return with_offsets(design, inputs, added)


def shifted(fitted: FitRecord, cases: Cases, effects: np.ndarray) -> Cases:
    """The cases, with each row's effects, (n, slots), times its columns added to its offsets."""
    return cases._replace(inputs=with_effects(fitted._design, cases.inputs, columns_at(fitted, cases) * effects))


def modes_of_rows(fitted: FitRecord, cases: Cases, remedy: str) -> np.ndarray:
    """(n, slots): the conditional modes of each row's levels."""
    return np.hstack([modes.estimate for modes in modes_at(fitted, random_modes(fitted), cases, remedy)])


def at_modes(fitted: FitRecord, cases: Cases, random: Any = True) -> Cases:
    """The cases with their random effects at the modes; or unless `random`, as they are."""
    if not isinstance(random, bool | np.bool_):
        raise ValueError(f"random must be True or False; got {random!r}.")
    if fitted._mixed is None or not random:
        return cases
    return shifted(fitted, cases, modes_of_rows(fitted, cases, _AT_ZERO))


def drawn_anew(fitted: FitRecord, cases: Cases, key: Any) -> Cases:
    """The cases with newly drawn effects for every level, whether or not the fit saw it."""
    factors, terms = cholesky_factors(fitted), fitted._design.randoms
    levels = [numbered(cells_of(term.keys, cases, None, "drop it")) for term in terms]
    sizes = [(int(codes.max(initial=-1)) + 1) * len(term.columns) for codes, term in zip(levels, terms, strict=True)]
    normals = np.split(scipy.special.ndtri(open_uniforms(as_key(key), sum(sizes), stream=1)), np.cumsum(sizes))
    effects = [
        np.einsum("nkl,nl->nk", factors[:, slots, slots][cases.members], draws.reshape(-1, len(term.columns))[codes])
        for term, slots, codes, draws in zip(terms, _slots(terms), levels, normals, strict=False)
    ]
    return shifted(fitted, cases, np.hstack(effects))
