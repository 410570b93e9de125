"""What the models share that give each class, component or state a density of one family."""

from collections.abc import Mapping
from typing import Any, Self

from likelihax.densities.base import Density
from likelihax.densities.families import as_density
from likelihax.densities.groups import merge_statistics
from likelihax.engine.parameters.constraints import Constraint
from likelihax.engine.parameters.layout import join_path
from likelihax.engine.parameters.penalties import Penalty
from likelihax.engine.protocol import AxisLabels, ColumnNames
from likelihax.models.supervised import Reader, require_single
from likelihax.support.trees import Tree, replaced


class PerClass(Reader):
    """A model with one density for each class. The first of its parameters is a probability for each class."""

    density: Density
    missing: bool

    merge = staticmethod(merge_statistics)

    def _take_density(self) -> None:
        """Make the `density` field a `Density`, which allows missing values if the model does."""
        object.__setattr__(self, "density", as_density(self.density, type(self).__name__))
        if self.missing:
            object.__setattr__(self, "density", self.density.allowing_missing())

    def _path(self, density_path: str) -> str:
        """The path among the model's parameters of one of the density's."""
        return join_path("density", density_path)

    def _of_density(self, params: Tree) -> Tree:
        """The density's part of the model's parameters."""
        return params.density

    def _with_density(self, density: Density) -> Self:
        return replaced(self, density=density)

    @property
    def _density_constraints(self) -> Mapping[str, Constraint]:
        return {self._path(path): constraint for path, constraint in self.density.class_constraints(":,").items()}

    def column_labels(self, columns: tuple[str, ...]) -> Mapping[str, AxisLabels]:
        """For each parameter with an entry for each column, the labels of its last axes."""
        return {self._path(path): labels for path, labels in self.density.column_labels(columns).items()}

    @property
    def in_numpy(self) -> bool:
        """Whether a small fit can run in NumPy, without compiling."""
        return self.density.in_numpy

    @property
    def insufficient(self) -> str | None:
        """Why the closed form does not hold for these data; None if it does."""
        return self.density.insufficient

    @property
    def own_penalties(self) -> tuple[Penalty, ...]:
        """The penalties that are part of the model, and that its closed form honours."""
        return self.density.own_penalties

    def _read(self, X: Any) -> tuple[Any, ColumnNames]:
        return self.density.read(X, "X")

    def _check_inputs(self, x: Any, used: Any, columns: ColumnNames, params: Tree = None) -> None:
        self.density.check_values(x, "X", used, columns, None if params is None else self._of_density(params))

    def _n_columns(self, params: Tree) -> int:
        require_single(params[0], 1)
        return self.density.n_columns(self._of_density(params))

    def _why_undefined(self) -> str:
        causes = {
            "Every class gives such a row probability 0.": self.density.zero_remedy,
            "A class has collapsed, if the fit's status says so.": self.density.collapse_remedy,
        }
        return " Or: ".join(f"{cause} {remedy}" for cause, remedy in causes.items() if remedy)
