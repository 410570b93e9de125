"""A call's route follows from its plan, its shapes and its device, and from nothing that ran before."""

import numpy as np
import pytest

import likelihax as lhx
from likelihax.engine.data import members
from likelihax.engine.run import route
from likelihax.engine.run.route import Control, Route
from likelihax.engine.setup.arguments import make_problem
from likelihax.engine.setup.user_code import examined
from tests.cases import D8, LINE, compilations, flat, logistic, logistic_data

IN_NUMPY, KERNELS = Route(Control.HOST, True, True), Route(Control.HOST, False, True)


def problem_of(model, start, n_rows, n_fits=None):
    shape = (n_rows,) if n_fits is None else (n_fits, n_rows)
    data = np.broadcast_to(1.0, shape), np.broadcast_to(1.0, shape)
    return make_problem(model, start, data, over=n_fits and "data")


@pytest.mark.parametrize(
    ("model", "n_rows", "n_fits", "asked", "expected"),
    [
        ("built in", 100, None, {}, IN_NUMPY),
        ("by hand", 100, None, {}, KERNELS),
        ("by hand", 10**6, None, {}, Route(Control.HOST, False, False)),
        ("built in", 100, 32, {}, IN_NUMPY),
        ("built in", 100, 32, {"repeats": 10}, Route(Control.PORTIONS, False, True)),
        ("built in", 100, 32, {"has_width": True}, Route(Control.PORTIONS, False, False)),
        ("built in", 100, 33, {}, Route(Control.PORTIONS, False, True)),
        ("by hand", 100, 10**4, {}, Route(Control.PORTIONS, False, False)),
        ("by hand", 100, 10**4, {"n_fits": 3, "is_careful": True}, KERNELS),
        ("by hand", 100, 10**4, {"n_fits": 300, "is_careful": True}, Route(Control.PORTIONS, False, False)),
    ],
)
def test_the_route_of_a_call(model, n_rows, n_fits, asked, expected):
    problem = problem_of(*((lhx.Logistic(), None) if model == "built in" else (logistic, LINE)), n_rows, n_fits)
    problem, asked = examined(problem, members.member_shapes(problem)), {"n_fits": n_fits or 1} | asked
    assert route.choose(problem, **asked) == expected
    assert route.choose(problem.replanned(platform="gpu"), **asked)[1:] == (False, False)


@pytest.mark.parametrize(
    "work",
    [
        lambda: lhx.fit(lhx.Logistic(), None, logistic_data(0)),
        lambda: lhx.fit(logistic, LINE, D8),
        lambda: lhx.fit(lhx.Mixture(lhx.Poisson(), 2), None, [0, 1, 1, 2, 20, 22, 25]),
        lambda: lhx.fit_batch(logistic, LINE, D8, over="weights", weights=np.arange(1.0, 321).reshape(40, 8)),
    ],
    ids=["built in", "by hand", "mixture", "batch"],
)
def test_the_same_call_gives_the_same_bits_and_compiles_only_at_first(work):
    first = flat(work()).tobytes()
    with compilations() as seen:
        assert all(flat(work()).tobytes() == first for _ in range(3))
    assert not seen
