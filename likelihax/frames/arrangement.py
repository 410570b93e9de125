"""How a formula's estimates are laid out for a reader: in sections, under the formula's own names."""

import numpy as np

from likelihax.engine.results.fit import Fit
from likelihax.engine.results.report import SummaryRow
from likelihax.frames.design.smooths import curves_in
from likelihax.frames.record import FitRecord
from likelihax.models.regression.core import RegressionCore
from likelihax.models.regression.mixed.mixed import RANDOM
from likelihax.models.survival.cox import Cox
from likelihax.support.numerics.links import LINKS

VARIANCES, OTHERS = "Variances, as standard deviations", "Other parameters"


def arranged(fitted: FitRecord, result: Fit) -> list[SummaryRow]:
    """The summary's rows for `result`, each with its section and name. Only a regression has sections.

    `result` is the fit as it is shown. The coefficients of smooths are left out.
    """
    model, layout = fitted._design.model, result._labels.layout
    if not isinstance(model, RegressionCore | Cox):
        return [SummaryRow(entry, name) for entry, name in enumerate(result.names)]
    leaves = {leaf.path: leaf for leaf in layout.leaves}

    def rows(path: str, section: str, name: str = "", form: object = None) -> list[SummaryRow]:
        entries = leaves[path].positions.ravel().tolist() if path in leaves else []
        return [SummaryRow(entry, name or result.names[entry][len(path) + 1 : -1], section, form) for entry in entries]

    effects: list[SummaryRow] = []
    variances, others = rows(RANDOM, VARIANCES), rows("thresholds", "Thresholds")
    is_gaussian, is_glm = list(model._links) == ["mean", "sd"], fitted._design.predictors[0].parameter is None
    for position, (name, link) in enumerate(list(model._links.items())[: 1 if is_glm else None]):
        prefix = "" if is_glm else f"{name}."
        if position and f"{name}.intercept" in model._nuisance:
            form = LINKS[link].value, LINKS[link].slope
            if is_gaussian:
                variances += rows(f"{name}.intercept", VARIANCES, "sd(residual)", form)
            else:
                others += rows(f"{name}.intercept", OTHERS, name, form)
            continue
        title = ("Fixed effects" if fitted._mixed else "Effects") + f" on {name}" * (not is_glm)
        title += " on the hazard" * isinstance(model, Cox) + f" ({link} scale)" * (link != "identity")
        effects += rows(f"{prefix}intercept", title, "Intercept") + rows(f"{prefix}coef", title)
    if is_gaussian:
        variances += rows("dispersion", VARIANCES, "sd(residual)", (np.sqrt, lambda variance: 0.5 / np.sqrt(variance)))
    else:
        others += rows("dispersion", OTHERS, "dispersion")
    found = effects + others + variances
    listed = {row.entry for row in found}
    if smooths := fitted._design.smooths:  # Each has one row in a table of its own.
        hidden = np.nonzero(curves_in(layout, smooths).entries)[1].tolist()
        found = [row for row in found if row.entry not in hidden]
    return found + [SummaryRow(entry, name, OTHERS) for entry, name in enumerate(result.names) if entry not in listed]


def distinct_names(fitted: FitRecord, rows: list[SummaryRow], result: Fit) -> list[str]:
    """Names that are unique without the sections: an effect on a later parameter follows its name, as in "sd: x"."""
    first = fitted._design.predictors[0].parameter
    owners = [result.names[row.entry].partition(".")[0] if first and is_effect(row) else first for row in rows]
    return [f"{owner}: " * (owner != first) + row.name for owner, row in zip(owners, rows, strict=True)]


def is_effect(row: SummaryRow) -> bool:
    return row.section.startswith(("Effects", "Fixed effects"))
