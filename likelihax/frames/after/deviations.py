"""A mixed fit as it is shown: with standard deviations and correlations in the place of Cholesky factors."""

import dataclasses
from typing import TYPE_CHECKING

import jax
import numpy as np

from likelihax.engine.parameters.constraints import Folded, fixed, interval, positive
from likelihax.engine.parameters.transform import transform_of
from likelihax.engine.results.fit import Fit
from likelihax.frames.after.random_effects import factors_of
from likelihax.frames.random_terms import entry_names
from likelihax.models.mixed.mixed import RANDOM
from likelihax.support.trees import replaced

if TYPE_CHECKING:
    from likelihax.frames.frame_fit import FrameFit


def as_shown(fitted: "FrameFit") -> Fit:
    if fitted._mixed is None:
        return fitted.result
    result, (rows, columns) = jax.device_get(fitted.result), fitted._mixed.places
    layout, batch = result._labels.layout, result.status.shape
    entries, on_diagonal = np.flatnonzero(layout.mask([RANDOM], "")), rows == columns
    factor = factors_of(fitted).reshape(*batch, rows[-1] + 1, -1)
    sd = np.linalg.norm(factor, axis=-1)
    with np.errstate(all="ignore"):
        units = factor / sd[..., None]
        cor = np.clip(units @ units.mT, -1, 1)[..., rows, columns]

        def slopes(own: np.ndarray, other: np.ndarray) -> np.ndarray:
            """Of each correlation, in the entries of its `own` row."""
            across = units[..., other[:, None], columns] - cor[..., None] * units[..., own[:, None], columns]
            return np.where(own[:, None] == rows, across / sd[..., own, None], 0)

        of_sd = np.where(rows[:, None] == rows, units[..., rows[:, None], columns], 0)
        jacobian = np.where(on_diagonal[:, None], of_sd, slopes(rows, columns) + slopes(columns, rows))
    theta, flagged = np.array(result._flat(result._params)), np.array(result._flat(result._flagged))
    theta[..., entries] = np.where(on_diagonal, sd[..., rows], cor)
    on_bound, faulty = result._on_bound[..., entries], (flagged & ~result._on_bound)[..., entries]
    is_singular = (on_bound & on_diagonal) @ (rows[:, None] == rows)
    flagged[..., entries] = np.where(on_diagonal, sd[..., rows] == 0, is_singular | np.isnan(cor))
    flagged[..., entries] |= faulty @ ((rows[:, None] == rows) | (rows[:, None] == columns))

    kept = [
        pair
        for pair in layout.constraints
        if not isinstance(pair[1], Folded) and RANDOM not in pair[0].partition("[")[0]
    ]
    kept += [(f"{RANDOM}[{entry}]", positive() if own else interval(-1, 1)) for entry, own in enumerate(on_diagonal)]
    kept += [
        (f"{RANDOM}[{entry}]", fixed())
        for entry in np.flatnonzero(
            transform_of(layout).fixed[entries] & (rows == columns) & ~np.isin(rows, rows[~on_diagonal])
        )
    ]
    named = layout.labelled({RANDOM: entry_names(fitted._design.randoms, as_factor=False)})
    labels = replaced(result._labels, layout=dataclasses.replace(named, constraints=tuple(kept)))
    shown = replaced(result, _params=layout.split(theta), _flagged=layout.split(flagged), _labels=labels)
    if result.cov is None:
        return shown
    whole = np.broadcast_to(np.eye(layout.size), result.cov.shape).copy()
    whole[..., entries[:, None], entries] = np.nan_to_num(jacobian)
    lacking = flagged | (np.isnan(np.diagonal(result.cov, 0, -2, -1)) & ~result._on_bound)
    cov = np.where(lacking[..., None] | lacking[..., None, :], np.nan, whole @ np.nan_to_num(result.cov) @ whole.mT)
    return shown._with_cov(cov.astype(theta.dtype), labels.errors)
