"""The built-in families, by name."""

from likelihax.densities.binomial import BINOMIAL
from likelihax.densities.exponential import EXPONENTIAL
from likelihax.densities.family import Family, MeanFamily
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
FAMILIES: dict[str, Family] = {**GLM_FAMILIES, "exponential": EXPONENTIAL}
