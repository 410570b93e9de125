"""Describe the public names and signatures, in the form that public_api.txt records them."""

import dataclasses
import enum
import inspect
import typing

import likelihax as lhx
from likelihax.engine.protocol import Model
from likelihax.interop import codec

# A model's other methods are hooks for the engine.
FOR_USERS = "init fit predict predict_proba predict_log_proba posterior decode sample deviance expectations entropy"
FOR_USERS += " logpdf logcdf logsf quantile mean variance"
# What each function returns has members of its own.
WITH_RESULTS = "profile delta lr_test check_mle compare fit_frame sequences family marginal grouped laplace"
WITH_RESULTS += " contour bootstrap_test neyman_interval calibrate"
INTERNAL = ("owners", "count", "firsts", "per_step", "totals", "holding", "keeping", "select", "remedies")
INTERNAL += ("n_rows", "expansion", "choose", "chosen")


def signature(name, function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return name + str(inspect.Signature([p for p in parameters if p.name != "self"]))


def members(kind):
    """The signature of each public method, and the name of each attribute."""
    if issubclass(kind, enum.Enum):
        return [f"{member.name} = {member.value}" for member in kind]
    if issubclass(kind, Exception):
        return []
    if hasattr(kind, "init") or hasattr(kind, "fit"):
        names = [name for name in FOR_USERS.split() if hasattr(kind, name)]
    else:
        own = [*vars(kind)] if dataclasses.is_dataclass(kind) else []
        names = [
            name for name in dict.fromkeys([*kind.__annotations__, *own]) if name[0] != "_" and name not in INTERNAL
        ]
    methods = {name: getattr(kind, name, None) for name in names}
    return [signature(name, method) if inspect.isfunction(method) else name for name, method in methods.items()]


def entry(name):
    """The signature of a public name, and its members or those of what it returns."""
    value = getattr(lhx, name)
    if not inspect.isclass(value):
        result = typing.get_type_hints(value)["return"] if name in WITH_RESULTS.split() else None
        return signature(name, value), members(result) if result else []
    is_built_by_users = not issubclass(value, enum.Enum | Exception | lhx.Fit)
    return signature(name, value) if is_built_by_users else name, members(value)


def lines():
    """A line for each public name, each of its members, each hook of a model, and each built-in type of parameters."""
    names = []
    for name in lhx.__all__:
        heading, its_members = entry(name)
        names += [heading, *(f"{name}: {member}" for member in its_members)]
    methods = [signature(name, hook) for name, hook in vars(Model).items() if inspect.isfunction(hook)]
    hooks = [f"hook: {hook}" for hook in [*Model.__annotations__, *methods] if hook[0] != "_" or "__call__" in hook]
    params = {f"params: {kind.__name__}{kind._fields}" for kind in codec._BUILT_IN if hasattr(kind, "_fields")}
    return names + hooks + sorted(params)
