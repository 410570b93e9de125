"""How a concrete call runs. Only the plan, the shapes and the device decide, so a call always gives the same bits."""

import enum
from typing import NamedTuple

import jax

from likelihax.engine.data import members
from likelihax.engine.data.devices import mesh_of
from likelihax.engine.data.problem import Plan, Problem
from likelihax.engine.objective.derived import MOST_PARAMETERS_IN_NUMPY
from likelihax.engine.pipeline.methods import TRUNCATED_NEWTON
from likelihax.engine.setup.limits import FEW_NUMBERS, MOST_NUMBERS_UNCHUNKED
from likelihax.support.inputs.sparse import sparse_parts
from likelihax.support.trees import arrays_of

# NumPy's work grows faster than its data: with the parameters, and with the steps of EM.
_MOST_WORK_OF_A_REGRESSION, _MOST_WORK_WITH_HIDDEN_VARIABLES = 2**27, 2**19
_SHORTEST_CHUNK = 256
# NumPy is through with so many small fits, in one call or in all of a caller's, before their program has compiled.
_MOST_FITS_IN_TURN, MOST_SMALL_FITS = 32, 200
_MOST_NUMBERS_IN_TURN = 2**23  # 20 logistic fits of 50,000 rows take it 0.5 s, and 2 s to compile.
# The careful test compiles for 5 to 9 s, and takes the host 10 to 50 ms a member.
_MOST_CAREFUL_IN_TURN = 16
_COST_OF_HIDDEN_VARIABLES = 8  # A fit by EM counts as this many others.


class Control(enum.Enum):
    """What runs a call's loops and branches."""

    HOST = "Python takes each step of one fit at a time"
    PORTIONS = "Python hands the unfinished members of a batch to one program"
    PROGRAM = "the whole call is one program"


class Route(NamedTuple):
    control: Control
    in_numpy: bool  # whether the kernels are NumPy's
    cheaply: bool  # whether XLA skips its optimisations


def choose(
    problem: Problem, n_fits: int = 1, repeats: int = 1, is_careful: bool = False, has_width: bool = False
) -> Route:
    """The route of one fit, or of `n_fits` members of a marked batch.

    `repeats` is how many such calls the caller will make. `is_careful` says that the members need the second pass,
    and `has_width` that the user chose how many advance together, which asks for an optimised program.
    """
    leaves, member, n_members = jax.tree.leaves(problem), problem, n_fits
    if is_batch := members.is_batched(leaves):
        member, n_members = members.member_shapes(problem), max(n_fits, members.batch_size_of(leaves))
    cheaply = _is_small(member, n_members)
    if mesh_of(members.unmarked(leaves) if is_batch else leaves) is not None:
        return Route(Control.PROGRAM, False, cheaply)
    if has_width and not is_careful:
        return Route(Control.PORTIONS, False, False)
    in_numpy = suits_numpy(member)
    in_turn = not is_batch or (in_numpy and _is_quicker_in_turn(member, n_fits, repeats, is_careful))
    if in_turn or (is_careful and n_fits <= _MOST_CAREFUL_IN_TURN):
        return Route(Control.HOST, in_numpy, _is_small(member, 1) if is_careful else cheaply)
    return Route(Control.PORTIONS, False, cheaply)


def pauses(plan: Plan) -> bool:
    """Whether a block of a batch's first pass stops for its slow members to be gathered.

    That takes a quarter off EM. Newton's steps differ so little in number that a CPU's narrow blocks lose a tenth.
    """
    return plan.method.iterative and (plan.platform != "cpu" or not plan.method.takes_hessian)


def _is_small(member: Problem, n_fits: int) -> bool:
    """Whether the work takes less time than optimising a program for it would."""
    n_numbers = n_fits * sum(array.size for array in arrays_of(member)) + member.fingerprint.n_bytes // 8
    n_numbers += n_fits * member.rows.inner_length
    n_numbers += member.rows.stream.n_rows if member.rows.stream else 0
    return member.plan.platform == "cpu" and n_numbers <= FEW_NUMBERS


def suits_numpy(problem: Problem) -> bool:
    """Whether one fit can run without compiling its model, and is then done sooner. Its arrays may be shapes."""
    plan, rows, size = problem.plan, problem.rows, problem.transform.size
    if plan.platform != "cpu" or not plan.hooks.in_numpy or plan.has_user_code or not plan.method.in_numpy:
        return False
    if plan.wide or (plan.method is TRUNCATED_NEWTON and not (plan.hessian or rows.stream)):
        return True
    if rows.stream or not all(penalty.has_products for penalty in problem.penalties_of(object)):
        return False
    is_closed = plan.hooks.degenerate and not plan.method.iterative
    if not is_closed and (size > MOST_PARAMETERS_IN_NUMPY or (plan.method.iterative and not plan.hessian)):
        return False
    n_numbers = sum(array.size for array in arrays_of(rows.data))
    if rows.chunk_size:
        is_tall = rows.chunk_size >= _SHORTEST_CHUNK and (rows.count or 0) * max(size, 8) >= MOST_NUMBERS_UNCHUNKED
        return is_tall and (is_closed or (plan.hooks.is_near_zero and plan.hooks.expansion))
    if is_closed or sparse_parts(rows.data):
        return is_closed and (plan.is_sparse or n_numbers + size <= MOST_NUMBERS_UNCHUNKED)
    if plan.hooks.most_in_turn:
        return True
    if plan.hooks.hidden:
        return n_numbers * size <= _MOST_WORK_WITH_HIDDEN_VARIABLES
    return n_numbers <= FEW_NUMBERS or (plan.hooks.expansion and n_numbers * (size + 100) <= _MOST_WORK_OF_A_REGRESSION)


def _is_quicker_in_turn(member: Problem, n_fits: int, repeats: int, is_careful: bool) -> bool:
    """Whether NumPy is through with these members before their program would have compiled."""
    plan = member.plan
    if plan.wide or member.rows.chunk_size:
        return True
    if plan.hooks.most_in_turn:  # A mixed model's second pass compiles for half a minute.
        return n_fits * repeats <= max(plan.hooks.most_in_turn, is_careful * MOST_SMALL_FITS)
    n_numbers = n_fits * repeats * sum(array.size for array in arrays_of(member.rows.data))
    n_fits *= (plan.starts or 1) * (_COST_OF_HIDDEN_VARIABLES if plan.hooks.hidden else 1)
    return n_fits <= _MOST_FITS_IN_TURN and n_fits * repeats <= MOST_SMALL_FITS and n_numbers <= _MOST_NUMBERS_IN_TURN
