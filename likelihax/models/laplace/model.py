"""`laplace`, and the likelihood that it returns."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from likelihax.engine.data import members
from likelihax.engine.data.problem import Problem
from likelihax.engine.parameters.constraints import Constraint
from likelihax.engine.parameters.layout import Layout
from likelihax.engine.results.fit import Fit
from likelihax.engine.results.labels import Choice
from likelihax.engine.run.dispatch import is_eager
from likelihax.engine.setup.user_code import examined
from likelihax.engine.setup.validation import explaining_trace_errors
from likelihax.engine.status import Status
from likelihax.inference.delta import Derived, range_of
from likelihax.inference.refit import Over, Refit, as_fit, refit
from likelihax.models.laplace import accuracy, answers
from likelihax.models.laplace.answers import Gap, Latent
from likelihax.models.laplace.importance import DRAWS_A_TURN, ROUNDS
from likelihax.models.laplace.joint import Joint, approximation, expansion
from likelihax.models.laplace.structure import Structure, find_structure
from likelihax.support.execution.control import synchronous, without_compiling
from likelihax.support.inputs.arrays import as_array, as_data, as_floats, cast_data, working_dtype
from likelihax.support.inputs.settings import as_key, whole_number
from likelihax.support.numerics.linalg import matmul
from likelihax.support.trees import Tree, callable_tree, is_array, is_traced, node, replaced, split_arrays, static

_NO_MODE = (
    "The log-likelihood is NaN wherever the search for the latent variables finds no strict maximum, or their "
    "Hessian has another pattern than was found. Start nearer the data, and make the density smooth in them."
)


@node
class Laplace:
    """What `laplace` returns. Its methods take a fit or a batch, and `penalty` and `over` as `profile` does."""

    _function: Callable[..., Tree]
    _start: Any  # flat
    _layout: Layout = static()
    _structure: Any = None
    _mode: Any = None  # at the parameters of the coming call, if the engine has searched for it
    _reported: Any = None  # the function that `delta` was given

    __eq__, __hash__ = object.__eq__, object.__hash__  # so that `jax.jit` takes it, although it holds arrays
    remedies: ClassVar[Mapping[Status, str]] = {Status.NONFINITE: _NO_MODE, Status.STALLED: _NO_MODE}

    @synchronous
    def __call__(self, params: Tree, data: Tree) -> Array:
        """Laplace's approximation to log p(data | params), as a scalar."""
        model = self
        if self._structure is None:
            dtype = working_dtype(params, data := as_data(data))
            params, data = cast_data((params, data), dtype)
            model = replaced(self, _start=as_floats(self._start, dtype))._analysed(params, data)
        arrays, rebuild = split_arrays((model, params, data))

        def integrate(arrays: list[Array]) -> Array:
            model, params, data = rebuild(arrays)
            joint = model._joint(params, data)
            return approximation(joint, joint.search(model._start) if model._mode is None else model._mode)

        # Outside a trace, each of its hundreds of operations would otherwise be compiled apart.
        return integrate(list(map(jnp.asarray, arrays))) if is_traced(arrays) else jax.jit(integrate)(arrays)

    @synchronous
    def latent(self, result: Fit, data: Any, *, penalty: Any = None, over: Over = "data") -> Latent:
        """The latent variables' `.mode` at the estimate and their `.stderr`, as trees like u.

        The variance is H⁻¹ + J·cov·J', where H is the negated Hessian in u, and J the mode's derivative in the
        parameters.
        """
        found = self._refit("latent", result, data, penalty, over).run(answers.estimates)
        return Latent(*map(self._unravel, found))

    @synchronous
    def delta(
        self,
        result: Fit,
        data: Any,
        function: Callable[[Tree, Tree], Any],
        constraint: Constraint | None = None,
        *,
        penalty: Any = None,
        over: Over = "data",
    ) -> Derived:
        """`function(params, u)` at the estimate and the mode, with its standard error by the delta method.

        The error includes the uncertainty of both. The result and `constraint` are as in `lhx.delta`.
        """
        refitted, constraint = self._refit("delta", result, data, penalty, over), range_of(constraint)
        problem = replaced(refitted.problem, model=replaced(refitted.problem.model, _reported=callable_tree(function)))
        value, stderr = refitted._replace(problem=examined(problem, members.member_shapes(problem))).run(
            answers.estimates
        )
        return Derived(value, stderr, None, value.shape[refitted.is_batch :], constraint)

    @synchronous
    def sample(self, result: Fit, data: Any, key: Array, n: int, *, penalty: Any = None, over: Over = "data") -> Tree:
        """n draws of u from the Gaussian approximation at the estimate: a tree like u, with an axis for the draws."""
        count, refitted = np.zeros((whole_number("n", n, 1), 0)), self._refit("sample", result, data, penalty, over)
        keys = jax.random.split(as_key(key), len(refitted.result)) if refitted.is_batch else as_key(key)
        return self._unravel(refitted.run(answers.draws, jax.random.key_data(keys), count))

    @synchronous
    def check(
        self, result: Fit, data: Any, key: Array, n: int = 2000, *, penalty: Any = None, over: Over = "data"
    ) -> Gap:
        """`.gap`, the exact log-likelihood less Laplace's, and its `.stderr`, by importance sampling with n draws.

        Both are NaN where the weights degenerate, and `.reason` says so.
        """
        turns = np.int32(ROUNDS * -(-whole_number("n", n, 1) // (ROUNDS * DRAWS_A_TURN)))
        refitted = self._refit("check", result, data, penalty, over)
        return without_compiling(Gap.of, refitted.run(answers.weights, None, (jax.random.key_data(as_key(key)), turns)))

    def _refit(self, caller: str, result: Fit, data: Any, penalty: Any, over: Over) -> Refit:
        return refit(caller, self, as_fit(result, caller), data, None, penalty, over)

    def _unravel(self, flat: Array) -> Tree:
        return self._layout.assemble(without_compiling(self._layout.split, flat))

    def _density(self, params: Tree, data: Tree, u: Array) -> Array:
        """f at the flat u: the sum of all that the user's function returns."""
        parts = jax.tree.leaves(self._function(params, self._layout.unravel(u), data))
        if not parts:
            raise ValueError("The function given to laplace returned nothing. Return log p(data, u | p), in any parts.")
        return functools.reduce(jnp.add, map(jnp.sum, parts)).astype(u.dtype)

    def _report(self, params: Tree, u: Array) -> Array:
        """The function that `delta` was given, at the flat u."""
        return jnp.asarray(self._reported(params, self._layout.unravel(u)), u.dtype)

    def _joint(self, params: Tree, data: Tree) -> Joint:
        return Joint(functools.partial(self._density, params, data), self._structure)

    # The hooks of `protocol.OfLatentVariables` and `OfApproximations`

    def n_rows(self, data: Tree) -> None:
        """None, since the approximation is one total with no term for each row."""
        return None

    def _analysed(self, params: Tree, data: Tree) -> Self:
        def density(inputs: Tree, u: Array) -> Array:
            return inputs[0]._density(*inputs[1:], u)

        with explaining_trace_errors():
            structure: Structure = find_structure(density, (self, params, data), self._start, self._layout)
        return replaced(self, _structure=structure)

    @property
    def _working_length(self) -> int:
        return self._structure.band.n_stored + self._structure.n_colours * self._layout.size

    def expansion(self, params: Tree, data: Tree, weights: Array, directions: Array) -> tuple[Array, Array, Array]:
        """The approximate log-likelihood, its gradient, and its information times each row of `directions`."""
        layout = Layout.of(params)
        density = jax.jit(lambda theta, u: self._density(layout.unravel(theta), data, u))
        value, gradient, information = expansion(density, self._structure, layout.ravel(params), self._mode)
        return value, gradient, matmul(directions, information)

    def _search(self, params: Tree, data: Tree, start: Array) -> Array:
        return self._joint(params, data).search(start)

    @property
    def _outline(self) -> "_Outline":
        return _Outline(replaced(self, _structure=None))

    def chosen(self, choice: Choice | None) -> Self:
        """The model itself, since it has no setting to choose."""
        return self

    def choose(self, problem: Problem, run: Callable[[Problem], Fit]) -> Fit:
        """The `Fit`, with a check of the approximation's accuracy unless it is traced."""
        result = run(problem := examined(problem, members.member_shapes(problem)))
        if is_eager(problem):
            return accuracy.checked(problem, result)
        return replaced(result, _labels=replaced(result._labels, choice=accuracy.UNCHECKED))


@node
class _Outline:
    """All of the user's code, with no search around it."""

    model: Laplace

    def __call__(self, params: Tree, data: Tree) -> Array:
        # So that the derivatives in the parameters show the custom rules that only u reaches.
        u = self.model._start + Layout.of(params).ravel(params)[0]
        reported = 0 if self.model._reported is None else jnp.sum(self.model._report(params, u))
        return self.model._density(params, data, u) + reported


def laplace(joint: Callable[[Tree, Tree, Tree], Tree], latent: Tree) -> Laplace:
    """A likelihood with its latent variables integrated out: log ∫ exp f(u) du ≈ f(û) − log det(−f″(û)/2π)/2.

    It finds the sparsity of f″ for itself, so a chain costs in proportion to its length. It is exact where f is
    quadratic in u. Otherwise a concrete fit checks it, and flags an estimate that is off by more than its error.

    Args:
        joint: `joint(params, u, data)` is f, log p(data, u | params), as an array or any tree of them. All are summed.
        latent: Where the search for the mode û starts: any pytree of arrays, which u will be like.

    >>> from jax.scipy.stats import norm
    >>> def random_walk(p, u, y):
    ...     return norm.logpdf(u[1:], u[:-1], p["step"]), norm.logpdf(y, u, 1)
    >>> model, y = lhx.laplace(random_walk, jnp.zeros(2)), [0, 3]
    >>> result = lhx.fit(model, {"step": 1.0}, y, constraints=lhx.positive())
    >>> print(f"{result.params['step'] ** 2:.3f}", model.latent(result, y).mode.tolist())
    7.000 [0.3333, 2.6667]
    """
    if isinstance(joint, type) or not callable(joint):
        raise ValueError(f"laplace takes a function joint(params, u, data); got {joint!r}.")
    start = jax.tree.map(lambda leaf: leaf if is_array(leaf) else as_array(leaf, "latent"), as_data(latent))
    layout = Layout.of(start)
    if not layout.size:
        raise ValueError('latent holds no numbers. Give the latent variables a start, as in {"h": jnp.zeros(n)}.')
    flat = without_compiling(lambda start: layout.ravel(start) * 1.0, start)
    if not is_traced(flat) and not np.isfinite(flat).all():
        raise ValueError(
            f"The start of the latent variable {layout.names[np.argmin(np.isfinite(flat))]} is not finite."
        )
    return Laplace(callable_tree(joint), flat, layout)
