"""The verdicts and estimates of hard fits stay as they were recorded."""

import json

import numpy as np
import pytest

from tests.cases import close
from tests.engine import corpus

RECORDED = json.loads(corpus.RECORD.read_text())
RECORDED["a collapse at zero"] |= {"status": "UNBOUNDED", "flagged": [1]}  # The record's NONFINITE was wrong.
# The record's search stalled before it saw the collapse, and flagged sound entries too. These are the spike's own.
RECORDED["a collapsing component by hand"] |= {"flagged": [1, 3], "stderr": [np.nan] * 6}
# Rounding decides how far a collapse gets, and where on its ridge a spare component ends.
LEFT_TO_ROUNDING = {"a collapsing component by hand": "loglik", "a spare component": "stderr"}
# It also decides, from one processor to the next, whether these entries of a failed fit are named with the others.
MAY_BE_FLAGGED_TOO = {"a collapse at zero": {0}, "NIST MGH09 start1": {2, 3}}


@pytest.mark.parametrize("name", RECORDED)
def test_a_hard_fit_is_as_recorded(name, every_way, request):
    cases = corpus.CASES if name in corpus.CASES else corpus.nist_cases(request.getfixturevalue("data_folder"))
    found, expected = corpus.describe(cases[name]), RECORDED[name]
    assert found["status"] == expected["status"]
    assert set(found["flagged"]) - MAY_BE_FLAGGED_TOO.get(name, set()) == set(expected["flagged"])
    errors = np.array(expected["stderr"])
    if LEFT_TO_ROUNDING.get(name) != "stderr":
        # Bennett5's errors move in their fourth digit with the last bits of the start.
        close(found["stderr"], errors, atol=0, rtol=1e-3 if "Bennett5" in name else 1e-4)
    # An entry without an error may lie anywhere along its ray or ridge, unless the fit converged.
    settled = np.isfinite(errors) | (expected["status"] in ("CONVERGED", "AT_BOUND"))
    gaps = np.abs(np.subtract(found["estimates"], expected["estimates"])) / np.nan_to_num(errors, nan=1)
    assert not (gaps[settled] > 1e-4).any()
    if settled.any() and LEFT_TO_ROUNDING.get(name) != "loglik":
        close(found["loglik"], expected["loglik"])
