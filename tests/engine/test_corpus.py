"""The verdicts and estimates of hard fits stay as they were recorded."""

import json
import re

import numpy as np
import pytest

from tests.cases import close
from tests.engine import corpus

RECORDED = json.loads(corpus.RECORD.read_text())
RECORDED["a collapse at zero"] |= {"status": "UNBOUNDED", "flagged": [1]}  # The record's NONFINITE was wrong.
# The record's search stalled before it saw the collapse, and flagged sound entries too. These are the spike's own.
RECORDED["a collapsing component by hand"] |= {"flagged": [1, 3], "stderr": [np.nan] * 6}
AT_AN_END_OF_THE_LINK = ("no extra zeros", "no overdispersion", "light tails")
STILL_CLIMBING = {"separated, adam": 1e-4, "NIST MGH09 start1": 1e-2}  # and how far their log-likelihoods may differ
STOPPED = ("out of steps", "a kink", "a class of one row")
# Rounding decides how far a collapse gets, but not where it is: these entries have these values.
COLLAPSES = {
    "a collapsing variance": {0: 2, 1: 0},
    "a collapse at zero": {0: 0, 1: 0},
    "a collapsing component": {1: 0.1, 3: 6, 5: 0},
    "a collapsing component by hand": {1: 6, 3: 0},
}
# It also decides, from one processor to the next, whether these entries of a failed fit are named with the others.
MAY_BE_FLAGGED_TOO = {"a collapse at zero": {0}, "NIST MGH09 start1": {2, 3}, "a spare component": {2, 3}}


def is_built_in(name):
    return name in corpus.CASES and getattr(corpus.CASES[name][0], "in_numpy", False)


# NIST's problems are of one structure, so only the hardest are compiled whole. Only a built-in model starts in NumPy.
RUNS = [(None, name) for name in RECORDED]
RUNS += [
    ("as one program", name) for name in RECORDED if name in corpus.CASES or re.search("MGH09|Bennett5|Eckerle4", name)
]
RUNS += [("over compiled kernels", name) for name in RECORDED if is_built_in(name)]


@pytest.mark.parametrize(("way", "name"), RUNS)
def test_a_hard_fit_is_as_recorded(way, name, pin, request, without_post_mortem):
    cases = corpus.CASES if name in corpus.CASES else corpus.nist_cases(request.getfixturevalue("data_folder"))
    pin(way)
    check(name, corpus.describe(cases[name]))


def test_the_small_sets_are_as_recorded_under_xlas_optimisations(pin, optimised):
    pin("as one program")
    for name in (f"small set {number} by hand" for number in range(30)):
        check(name, corpus.describe(corpus.CASES[name]))


def check(name, found):
    expected = RECORDED[name]
    assert found["status"] == expected["status"]
    assert set(found["flagged"]) - MAY_BE_FLAGGED_TOO.get(name, set()) == set(expected["flagged"])
    errors, estimates = np.array(expected["stderr"]), np.array(found["estimates"])
    assert np.isfinite(estimates).all()
    if name != "a spare component":  # Rounding decides where on its ridge that ends.
        # Bennett5's errors move in their fourth digit with the last bits of the start.
        close(found["stderr"], errors, atol=0, rtol=1e-3 if "Bennett5" in name else 1e-4, equal_nan=True)
    # An entry without an error may lie anywhere along its ray or ridge, unless the fit converged or was stopped.
    settled = np.isfinite(errors) | (expected["status"] in ("CONVERGED", "AT_BOUND")) | (name in STOPPED)
    if name in AT_AN_END_OF_THE_LINK:
        (entry,) = expected["flagged"]
        assert estimates[entry] * np.sign(expected["estimates"][entry]) > 20
        settled[entry] = False
    gaps = np.abs(estimates - expected["estimates"]) / np.nan_to_num(errors, nan=1)
    assert (gaps[settled] <= 1e-4).all()
    if name in COLLAPSES:
        close(estimates[list(COLLAPSES[name])], list(COLLAPSES[name].values()), 1e-4)
    else:  # Wherever on a ray a fit ends, its likelihood has reached the supremum.
        close(found["loglik"], expected["loglik"], STILL_CLIMBING.get(name, 1e-6))
