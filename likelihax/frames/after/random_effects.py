"""A mixed fit's random effects: their covariances, their conditional modes, and what they add to each row."""

import itertools
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import scipy

from likelihax.frames.after.cases import Cases
from likelihax.frames.after.levels import Modes, cells_of, each_fit, modes_at, with_offsets
from likelihax.frames.design.random_terms import RandomTerm, effects_of
from likelihax.linalg.ties import ties_of
from likelihax.models.regression.mixed.conditional import Conditional
from likelihax.models.regression.mixed.laplace import Laplace
from likelihax.models.regression.mixed.mixed import Mixed, random_of
from likelihax.support.display.group_labels import with_groups
from likelihax.support.execution.control import in_numpy, on_host, without_compiling
from likelihax.support.execution.draws import open_uniforms
from likelihax.support.execution.tracing import has_user_code
from likelihax.support.extras import optional
from likelihax.support.inputs.frames import numbered
from likelihax.support.inputs.settings import as_key
from likelihax.support.numerics.links import LINKS, Parameter

if TYPE_CHECKING:
    import pandas

    from likelihax.frames.frame_fit import FrameFit


_AT_ZERO = "pass random=False to set the random effects to 0"


def require_mixed(fitted: "FrameFit", caller: str) -> Mixed:
    if fitted._mixed is None:
        raise ValueError(f'{caller} needs a random term in the formula, as in "y ~ x + (1 | g)".')
    return fitted._mixed


def factors_of(fitted: "FrameFit") -> np.ndarray:
    """(fits, slots, slots): the Cholesky factors."""
    random = np.asarray(random_of(fitted.result.params), float)
    return without_compiling(require_mixed(fitted, "random_cov").factor, random.reshape(-1, random.shape[-1]))


def _slots(terms: list[RandomTerm]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(np.cumsum([0, *(len(term.columns) for term in terms)]))))


def covariances(fitted: "FrameFit") -> dict[str, np.ndarray]:
    factors, terms = factors_of(fitted), fitted._design.randoms
    cov, groups = factors @ factors.mT, np.array([term.group for term in terms for _ in term.columns])
    own = {term.group: np.flatnonzero(groups == term.group) for term in terms}
    return {
        name: cov[:, slots[:, None], slots].reshape(*fitted.result.status.shape, len(slots), -1)
        for name, slots in own.items()
    }


def find_modes(fitted: "FrameFit") -> list[Modes]:
    """With `by=` the groups share no effect, so they are one problem in which each row has its own parameters."""
    kept, model, terms = fitted._kept("random_effects"), require_mixed(fitted, "random_effects"), fitted._design.randoms
    effects, factors = effects_of(terms, kept.rows.random, kept.weights, members=kept.members), factors_of(fitted)
    loadings = sum(factors[kept.members, slot].T * z for slot, z in enumerate(effects.z))
    fixed, etas = model.fixed, np.empty((len(model.fixed._links), len(kept.members)))

    def at_mode(etas: Any, loadings: Any, effects: Any, rows: Any) -> tuple[Any, Any]:
        parameters = tuple(map(Parameter, map(LINKS.__getitem__, fixed._links.values()), etas))
        at = Laplace(Conditional(fixed, rows, parameters, loadings, model.targets, effects, ties_of(effects)))
        return at.at_rows, at.precision.covariances

    with on_host(float):
        for positions, params, rows in each_fit(fitted, "random_effects"):
            for eta, parameter in zip(etas, fixed._parameters(params, fixed._rows(rows.data, etas)), strict=True):
                eta[positions] = parameter.eta
        given = etas, loadings, effects, fixed._rows(kept.rows.data, etas)
        found = None if has_user_code(model) else at_mode(*given)
    modes, cov = found or in_numpy(jax.jit(at_mode)(*given))
    tables = []
    for slots, own in zip(_slots(terms), kept.rows.random, strict=True):
        cells = np.column_stack([kept.members, own.codes])
        firsts = np.unique(numbered(cells), return_index=True)[1]
        factor = factors[kept.members[firsts]][:, slots, slots]
        variances = np.einsum("nkl,lmn,nkm->nk", factor, cov[slots, slots][..., firsts], factor)
        tables.append(Modes(cells[firsts], np.einsum("nkl,ln->nk", factor, modes[slots, firsts]), np.sqrt(variances)))
    return tables


def table(fitted: "FrameFit") -> "pandas.DataFrame":
    require_mixed(fitted, "random_effects")
    pandas, design, parts = optional("pandas"), fitted._design, []
    for term, modes in zip(design.randoms, fitted._modes, strict=True):
        keys = [
            [levels[code] for code in codes]
            for levels, codes in zip(design.levels_of(term.keys), modes.cells.T[1:], strict=True)
        ]
        levels = keys[0] if len(keys) == 1 else [":".join(map(str, own)) for own in zip(*keys, strict=True)]
        for column, name in enumerate(term.columns):
            figures = {"estimate": modes.estimate[:, column], "stderr": modes.stderr[:, column]}
            parts.append(
                pandas.DataFrame({"group": term.group, "level": levels, "term": name, **figures}, modes.cells[:, 0])
            )
    whole = pandas.concat(parts).sort_index(kind="stable")
    return with_groups(whole.reset_index(drop=True), fitted._grouping, whole.index)


def _shifted(fitted: "FrameFit", cases: Cases, effects: list[np.ndarray]) -> Cases:
    """With each term's effects, (n, columns), in the offsets."""
    design, added = fitted._design, dict[str | None, Any]()
    if cases.are_new:
        columns = design.new_random_columns(cases.frame, cases.positions)
    else:
        columns = [own.z for own in fitted._kept("This").rows.random]
    for term, z, own in zip(design.randoms, columns, effects, strict=True):
        added[term.predictor.parameter] = added.get(term.predictor.parameter, 0) + np.sum(z.values * own, axis=1)
    return cases._replace(inputs=with_offsets(design, cases.inputs, added))


def at_modes(fitted: "FrameFit", cases: Cases, random: Any = True) -> Cases:
    if not isinstance(random, bool | np.bool_):
        raise ValueError(f"random must be True or False; got {random!r}.")
    if fitted._mixed is None or not random:
        return cases
    return _shifted(fitted, cases, [modes.estimate for modes in modes_at(fitted, cases, _AT_ZERO)])


def drawn_anew(fitted: "FrameFit", cases: Cases, key: Any) -> Cases:
    """With new effects for every level, whether or not the fit saw it."""
    factors, terms = factors_of(fitted), fitted._design.randoms
    levels = [numbered(cells_of(term.keys, cases, None, "drop it")) for term in terms]
    sizes = [(int(own.max(initial=-1)) + 1) * len(term.columns) for own, term in zip(levels, terms, strict=True)]
    normals = np.split(scipy.special.ndtri(open_uniforms(as_key(key), sum(sizes), stream=1)), np.cumsum(sizes))
    effects = [
        np.einsum("nkl,nl->nk", factors[:, slots, slots][cases.members], draws.reshape(-1, len(term.columns))[own])
        for term, slots, own, draws in zip(terms, _slots(terms), levels, normals, strict=False)
    ]
    return _shifted(fitted, cases, effects)
