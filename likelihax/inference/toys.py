"""Fits to simulated data, a block at a time: what the parametric bootstrap, its test and its intervals share."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.data import members
from likelihax.engine.data.devices import device_of, on_device
from likelihax.engine.data.problem import Problem
from likelihax.engine.parameters.layout import path_of
from likelihax.engine.results.assembly import merged
from likelihax.engine.results.fit import Fit
from likelihax.engine.run.batch.blocks import choose_widths
from likelihax.engine.run.batch.fit_batch import run_batch
from likelihax.engine.run.dispatch import is_eager
from likelihax.engine.run.programs import Call, executable
from likelihax.engine.setup import limits
from likelihax.engine.setup.arguments import convert_data
from likelihax.engine.setup.fingerprint import Fingerprint
from likelihax.engine.setup.validation import explaining_trace_errors
from likelihax.inference.hypotheses import refuse_pseudo
from likelihax.inference.refit import Refit
from likelihax.support.display.progress import progress_bar
from likelihax.support.execution.control import on_host
from likelihax.support.inputs.arrays import cast_data
from likelihax.support.inputs.settings import as_key
from likelihax.support.trees import Tree, is_array, is_traced, replaced

Simulate: TypeAlias = Callable[[Tree, Array], Tree]

_MOST_NUMBERS_IN_A_BLOCK, _MOST_IN_A_BLOCK = 2**23, 2**14
# For so many fits in all, an optimised program is done sooner than one that is compiled cheaply.
_FEWEST_TO_OPTIMISE = 100_000


def require_single_rows(weights: Any) -> None:
    """Raise unless every weight is 0 or 1."""
    if weights is not None and not np.isin(weights, (0, 1)).all():
        raise ValueError(
            "A simulation draws each row once, and these weights count rows more often, or weigh them. "
            "Repeat the rows in place of the weights, or resample them without simulate=."
        )


class Toys:
    """n simulated data sets for a problem. Set i takes the same random numbers whatever the parameters."""

    def __init__(self, problem: Problem, simulate: Any, key: Any, n: int, repeats: int = 1) -> None:
        """`repeats` is about how often each will be fitted."""
        if not is_eager(problem) or is_traced(key):
            raise TypeError("A simulation runs its own batches, and needs concrete values. Call it outside jit.")
        require_single_rows(problem.rows.weights)
        self.n, self.key, self.advance = n, jax.random.key_data(as_key(key)), lambda _: None
        self._trace(problem, _simulator(problem, simulate))
        width = sum(math.prod(aval.shape) for aval in self.program.out_avals)
        self.size = math.ceil(n / math.ceil(n / max(1, min(_MOST_IN_A_BLOCK, _MOST_NUMBERS_IN_A_BLOCK // width))))
        self.is_small = problem.plan.platform == "cpu" and repeats * n * width <= limits.FEW_NUMBERS
        self.is_long, self.device = repeats * n >= _FEWEST_TO_OPTIMISE, device_of(problem)

    def _trace(self, problem: Problem, simulate: Simulate) -> None:
        """Trace the simulator once. Leaves that depend on neither key nor parameters, such as X, become `shared`."""

        def drawn(theta: Array, key: Array) -> list[Array]:
            data = simulate(problem.naming.layout.unravel(theta), jax.random.wrap_key_data(key, impl="threefry2x32"))
            leaves = _checked_leaves(problem, data)
            self.shared = [None if is_traced(leaf) else leaf for leaf in leaves]
            return [leaf for leaf in leaves if is_traced(leaf)]

        with explaining_trace_errors():
            self.program = jax.make_jaxpr(drawn)(np.zeros(problem.layout.size, problem.rows.dtype), self.key)
        if not self.program.out_avals:
            raise ValueError("simulate returned fixed data. Draw them from its key, with jax.random.")
        self.fingerprint = Fingerprint()
        self.fingerprint.add(self.program.jaxpr)

    @contextlib.contextmanager
    def counting(self, total: int | None, progress: bool | str) -> Iterator[None]:
        """A context in which a progress bar counts the fits."""
        with progress_bar(total, progress) as self.advance:
            yield

    def blocks(self, theta: np.ndarray) -> Iterator[tuple[list[Any], int]]:
        """The leaves of the data at these parameters, and how many of the block's members count."""
        for first in range(0, self.n, self.size):
            given = self.program.jaxpr, list(self.program.consts), theta, self.key, np.uint32(first)
            with on_device(self.device):
                call = Call(_draw_block, self.fingerprint, *given, size=self.size)
                drawn = iter(executable(call, self.is_small, is_kernel=True)(call))
            leaves = [members.Batched(next(drawn)) if leaf is None else leaf for leaf in self.shared]
            yield leaves, min(self.size, self.n - first)

    def fit(self, problem: Problem, start: np.ndarray | None, block: tuple[list[Any], int]) -> Fit:
        """The fits to a block's members that count, as NumPy arrays. A `start` of None is the model's own."""
        (leaves, count), structure = block, jax.tree.structure(problem.rows.data)
        problem = replaced(problem, start=None if start is None else problem.layout.unravel(start))
        width = choose_widths(problem, None, self.size).first if self.is_long else None
        batch = replaced(problem, rows=replaced(problem.rows, data=jax.tree.unflatten(structure, leaves)))
        result = run_batch(batch, width, False, math.ceil(self.n / self.size))
        self.advance(count)
        return jax.tree.map(lambda leaf: np.asarray(leaf)[:count], result)


def _draw_block(program: Any, constants: list[Any], theta: Array, key: Array, first: Array, *, size: int) -> Any:
    """The simulated leaves of `size` data sets, from set number `first` on."""

    def of_member(number: Array) -> Any:
        member_key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), number)
        return jax.core.eval_jaxpr(program, constants, theta, jax.random.key_data(member_key))

    return jax.vmap(of_member)(first + jnp.arange(size, dtype=np.uint32))


def _simulator(problem: Problem, simulate: Any) -> Simulate:
    """The user's simulator or the model's own, as a function that returns data converted for the model."""
    model = problem.model
    if simulate is True and hasattr(model, "_simulated"):
        return lambda params, key: model._simulated(params, problem.rows.data, key)
    if not callable(simulate):
        reason = "This likelihood has no sampler of its own" if simulate is True else f"simulate is {simulate!r}"
        raise ValueError(f"{reason}. Pass a function simulate(params, key) that returns one data set.")
    return lambda params, key: convert_data(model, problem.plan.hooks.inputs, simulate(params, key))[0]


def _checked_leaves(problem: Problem, data: Tree) -> list[Any]:
    """The leaves of simulated data, which must have the places and the shapes of the fitted ones."""
    found, wanted = (
        {"data" + path_of(keys, "."): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}
        for tree in (cast_data(data, problem.rows.dtype), problem.rows.data)
    )
    shapes = [[leaf.shape if is_array(leaf) else leaf for leaf in tree.values()] for tree in (found, wanted)]
    if list(found) != list(wanted) or shapes[0] != shapes[1]:
        given, needed = (jax.tree.map(np.shape, tree) for tree in (data, problem.rows.data))
        raise ValueError(f"simulate must return one data set like the fitted one, of the shapes {needed}, not {given}.")
    return list(found.values())


def joined_fits(blocks: list[Fit]) -> Fit:
    """The batches of fits as one, in order."""
    ends = np.cumsum([len(block) for block in blocks])
    return jax.device_put(
        merged([(np.arange(end - len(fit), end), fit) for end, fit in zip(ends, blocks, strict=True)])
    )


def simulated_fits(again: Refit, simulate: Any, key: Any, n: int, progress: bool | str) -> Fit:
    """The parametric bootstrap: a batch of fits to data that are simulated at the estimate."""
    problem, result = again.problem, again.result
    toys, stderr = Toys(problem, simulate, key, n), "auto" if result.cov is not None else False
    refuse_pseudo(result, "A simulation")
    hessian, keeps_cov = limits.choose_hessian(problem.layout, problem.plan.method, stderr, problem.penalty, n)
    problem, theta = problem.replanned(hessian=hessian, stderr=keeps_cov), np.asarray(result._flat(result._params))
    with toys.counting(n, progress):
        start = start_for(problem, theta, result._on_bound)
        return joined_fits([toys.fit(problem, start, block) for block in toys.blocks(theta)])


def start_for(problem: Problem, theta: Any, on_bound: Any = False) -> Any:
    """Near θ and off its bounds; or None for a mixed model's own start. From a variance of 0 no gradient leads away."""
    folded = problem.transform.folds[0]
    if len(folded) and not problem.transform.fixed.any():
        return None
    (low, high), transform = problem.transform.limits, problem.transform
    with on_host(theta.dtype):
        start = np.array(transform.backed_off(theta, np.asarray(on_bound) | (theta <= low) | (theta >= high)))
    start[folded] = np.where(start[folded] == 0, 0.1, start[folded])
    return start
