"""NIST's regression problems as Gaussian likelihoods with a free variance. The files are under LIKELIHAX_DATA."""

import dataclasses
import json
import math
import pathlib

import jax.numpy as jnp
import numpy as np

import likelihax as lhx


@dataclasses.dataclass
class Regression:
    name: str
    entry: dict
    columns: dict
    y: np.ndarray

    def mean(self, b, xp=jnp):
        names = self.entry.get("parameters") or [f"b{index + 1}" for index in range(len(b))]
        functions = {name: getattr(xp, name) for name in ("exp", "sin", "cos", "arctan", "pi")}
        return eval(
            self.entry["formula"], {"__builtins__": {}}, functions | self.columns | dict(zip(names, b, strict=True))
        )

    def loglik(self, params, y, xp=jnp):
        return -(xp.log(2 * math.pi * params["var"]) + (y - self.mean(params["b"], xp)) ** 2 / params["var"]) / 2

    def start(self, b):
        """The variance starts at the mean squared residual of `b`."""
        b = np.asarray(b, float)
        return {"b": b, "var": np.mean((self.y - self.mean(b, np)) ** 2)}

    def fit(self, b, **options):
        return lhx.fit(self.loglik, self.start(b), self.y, constraints={"var": lhx.positive()}, **options)

    @property
    def certified_loglik(self):
        return -len(self.y) / 2 * (math.log(2 * math.pi * self.entry["rss"] / len(self.y)) + 1)


def load(data_folder, kind):
    """The "linear" or the "nonlinear" problems. Lanczos1 is left out: its certified digits miss its certified RSS."""
    folder = pathlib.Path(data_folder) / "nist"
    problems = {}
    for name, entry in json.loads((folder / f"{kind}.json").read_text()).items():
        columns = dict(zip(entry["columns"], np.loadtxt(folder / entry["file"], skiprows=60).T, strict=True))
        y = columns.pop("y")
        problems[name] = Regression(name, entry, columns, y if entry.get("response", "y") == "y" else np.log(y))
    problems.pop("Lanczos1", None)
    return problems
