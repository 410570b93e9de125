"""A mixed fit's random effects: their covariances, their conditional modes, and what they add to each row."""

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
import scipy

from likelihax.frames.after.cases import Cases
from likelihax.frames.after.surfaces import RegressionSurface, surface_of
from likelihax.frames.design.random_terms import RandomTerm, effects_of
from likelihax.models.mixed.laplace import Conditional, Laplace
from likelihax.models.mixed.mixed import Mixed, random_of
from likelihax.models.mixed.ties import ties_of
from likelihax.support.display.group_labels import with_groups
from likelihax.support.execution.control import in_numpy, on_host, without_compiling
from likelihax.support.execution.draws import open_uniforms
from likelihax.support.execution.tracing import has_user_code
from likelihax.support.extras import optional
from likelihax.support.inputs.frames import numbered, recoded, require_finite
from likelihax.support.inputs.settings import as_key

if TYPE_CHECKING:
    import pandas

    from likelihax.frames.frame_fit import FrameFit


class Modes(NamedTuple):
    """Of one term. Its fields are part of the saved format."""

    cells: np.ndarray  # (levels, 1 + keys), sorted: each level's fit, and its codes
    estimate: np.ndarray  # (levels, columns)
    stderr: np.ndarray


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
    surface, cases = surface_of(fitted, "random_effects", False, warns=False), Cases.fitted(kept, fitted._design)
    assert isinstance(surface, RegressionSurface)
    effects, factors = effects_of(terms, kept.rows.random, kept.weights, members=kept.members), factors_of(fitted)
    loadings = sum(factors[kept.members, slot].T * own for slot, own in enumerate(effects.z))
    etas = surface.predictors(cases.inputs, kept.members).etas

    def at_mode(etas: Any, loadings: Any, effects: Any, rows: Any) -> tuple[Any, Any]:
        fixed = surface.parameters(etas)
        at = Laplace(Conditional(model.regression, rows, fixed, loadings, model._targets, effects, ties_of(effects)))
        return at.at_rows, at.precision.covariances

    with on_host(float):
        given = etas, loadings, effects, model.regression._rows(kept.rows.data, loadings)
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


def of_member(modes: list[Modes], member: int) -> list[Modes]:
    tables = [Modes(*(part[own.cells[:, 0] == member] for part in own)) for own in modes]
    return [own._replace(cells=own.cells * (np.arange(own.cells.shape[1]) > 0)) for own in tables]


def table(fitted: "FrameFit") -> "pandas.DataFrame":
    require_mixed(fitted, "random_effects")
    pandas, design, parts = optional("pandas"), fitted._design, []
    for term, modes in zip(design.randoms, fitted._modes, strict=True):
        keys = [
            [levels[code] for code in codes]
            for levels, codes in zip(design.levels_of(term), modes.cells.T[1:], strict=True)
        ]
        levels = keys[0] if len(keys) == 1 else [":".join(map(str, own)) for own in zip(*keys, strict=True)]
        for column, name in enumerate(term.columns):
            figures = {"estimate": modes.estimate[:, column], "stderr": modes.stderr[:, column]}
            parts.append(
                pandas.DataFrame({"group": term.group, "level": levels, "term": name, **figures}, modes.cells[:, 0])
            )
    whole = pandas.concat(parts).sort_index(kind="stable")
    return with_groups(whole.reset_index(drop=True), fitted._grouping, whole.index)


def _cells(term: RandomTerm, cases: Cases, levels: list[tuple[Any, ...]] | None) -> np.ndarray:
    """Coded by the fit's levels, with −1 for another; or else by the frame's own."""
    columns = {name: cases.frame.categories(name) for name in term.keys}
    if cases.are_new:
        require_finite(columns, "Give each row its level, or pass random=False to set the random effects to 0.")
    codes = [own.values for own in columns.values()]
    for number, (own, known) in enumerate(zip(columns.values(), levels or (), strict=False)):
        places = {level: code for code, level in enumerate(known)}
        codes[number] = recoded(own, (places.get(level, -1) for level in own.levels or ()))
    return np.column_stack([cases.members, *(own[cases.positions] for own in codes)]).astype(np.int64)


def _shifted(fitted: "FrameFit", cases: Cases, effects: list[np.ndarray]) -> Cases:
    """With each term's effects, (n, columns), in the offsets."""
    design, (x, *rest) = fitted._design, cases.inputs
    offsets = dict(rest[0]) if rest and isinstance(rest[0], Mapping) else dict(zip(["mean"], rest, strict=False))
    if cases.are_new:
        columns = design.new_random_columns(cases.frame, cases.positions)
    else:
        columns = [own.z for own in fitted._kept("This").rows.random]
    for term, z, own in zip(design.randoms, columns, effects, strict=True):
        name = term.predictor.parameter or "mean"
        offsets[name] = offsets.get(name, 0) + np.sum(z.values * own, axis=1)
    return cases._replace(inputs=(x, offsets))


def at_modes(fitted: "FrameFit", cases: Cases, random: Any = True) -> Cases:
    if not isinstance(random, bool | np.bool_):
        raise ValueError(f"random must be True or False; got {random!r}.")
    if fitted._mixed is None or not random:
        return cases
    effects = []
    for term, modes in zip(fitted._design.randoms, fitted._modes, strict=True):
        cells = _cells(term, cases, fitted._design.levels_of(term))
        known, wanted = np.split(numbered(np.vstack([modes.cells, cells]) + 1), [len(modes.cells)])
        places = np.minimum(np.searchsorted(known, wanted), len(known) - 1)
        if (unseen := cases.positions[known[places] != wanted]).size:
            level = ":".join(str(cases.frame.series(name)[int(unseen[0])]) for name in term.keys)
            raise ValueError(
                f"The fit never saw the level {level!r} of {term.group}, at row {unseen[0]}, so it has no random "
                "effect for it. Pass random=False to set the effects to 0, or drop those rows."
            )
        effects.append(modes.estimate[places])
    return _shifted(fitted, cases, effects)


def drawn_anew(fitted: "FrameFit", cases: Cases, key: Any) -> Cases:
    """With new effects for every level, whether or not the fit saw it."""
    factors, terms = factors_of(fitted), fitted._design.randoms
    levels = [numbered(_cells(term, cases, None)) for term in terms]
    sizes = [(int(own.max(initial=-1)) + 1) * len(term.columns) for own, term in zip(levels, terms, strict=True)]
    normals = np.split(scipy.special.ndtri(open_uniforms(as_key(key), sum(sizes), stream=1)), np.cumsum(sizes))
    effects = [
        np.einsum("nkl,nl->nk", factors[:, slots, slots][cases.members], draws.reshape(-1, len(term.columns))[own])
        for term, slots, own, draws in zip(terms, _slots(terms), levels, normals, strict=False)
    ]
    return _shifted(fitted, cases, effects)
