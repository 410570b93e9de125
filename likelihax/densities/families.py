"""The families of a GLM, by name."""

from likelihax.densities.binomial import BINOMIAL
from likelihax.densities.family import MeanFamily
from likelihax.densities.gamma import GAMMA
from likelihax.densities.gaussian import GAUSSIAN
from likelihax.densities.inverse_gaussian import INVERSE_GAUSSIAN
from likelihax.densities.negative_binomial import NEGATIVE_BINOMIAL
from likelihax.densities.poisson import POISSON

GLM_FAMILIES: dict[str, MeanFamily] = {
    "gaussian": GAUSSIAN,
    "binomial": BINOMIAL,
    "poisson": POISSON,
    "gamma": GAMMA,
    "inverse_gaussian": INVERSE_GAUSSIAN,
    "negative_binomial": NEGATIVE_BINOMIAL,
}
