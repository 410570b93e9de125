"""Write reference.md from the signatures and docstrings."""

import dataclasses
import enum
import inspect
import pathlib
import typing

import likelihax as lhx

SECTIONS = {
    "Fitting": "fit fit_batch fit_stream pad minibatch Fit Status FitWarning FitError",
    "Constraints": "positive interval simplex sum_to_zero positive_definite ordered fixed",
    "Penalties": "ridge lasso firth pseudocounts",
    "Models": "Logistic Softmax Ordinal GLM Regression Cox MaxEnt GDA NaiveBayes Mixture HMM CRF",
    "Densities": ("Gaussian MultivariateGaussian Bernoulli Categorical Multinomial Poisson Exponential Gamma Columns"),
    "Families": "family zero_inflated hurdle truncated",
    "Random effects and latent variables": "marginal grouped laplace gmrf_logpdf",
    "Data": "censored between sequences sparse",
    "After the fit": "profile contour bootstrap sandwich influence delta lr_test wald_test score_test check_mle",
    "Simulation": "bootstrap_test neyman_interval calibrate",
    "Generative beside discriminative": (
        "conditional blend semi_supervised twin estimate_prior class_shares compare Shift plot_regions plot_densities"
    ),
    "Frames, scikit-learn and files": "fit_frame table Classifier Regressor save load",
}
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
    """The heading, the docstring and the members of a public name."""
    value = getattr(lhx, name)
    if not inspect.isclass(value):
        result = typing.get_type_hints(value)["return"] if name in WITH_RESULTS.split() else None
        return signature(name, value), value.__doc__, members(result) if result else []
    is_built_by_users = not issubclass(value, enum.Enum | Exception | lhx.Fit)
    return signature(name, value) if is_built_by_users else name, value.__doc__, members(value)


def summary(docstring):
    return " ".join(inspect.cleandoc(docstring).partition("\n\n")[0].split())


def page():
    lines = ["# Reference", "", "Every public name. `help(lhx.fit)` and its like give the arguments and an example."]
    for title, names in SECTIONS.items():
        lines += ["", f"## {title}"]
        for heading, docstring, own in map(entry, names.split()):
            lines += ["", f"`{heading}`", "", f"> {summary(docstring)}"]
            lines += [">", "> Members: " + ", ".join(f"`{name}`" for name in own)] if own else []
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    pathlib.Path(__file__).with_suffix(".md").write_text(page(), encoding="utf-8")
