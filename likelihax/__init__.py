"""Maximum likelihood on JAX: one fit or thousands in a compiled call, each with a verdict."""

from likelihax.densities.bernoulli import Bernoulli
from likelihax.densities.categorical import Categorical
from likelihax.densities.gaussian import Gaussian, MultivariateGaussian
from likelihax.densities.multinomial import Multinomial
from likelihax.engine.batch import fit_batch
from likelihax.engine.constraints import fixed, interval, ordered, positive, positive_definite, simplex, sum_to_zero
from likelihax.engine.fit import fit
from likelihax.engine.padding import pad
from likelihax.engine.penalties import firth, lasso, pseudocounts, ridge
from likelihax.engine.result import Fit
from likelihax.engine.status import FitError, FitWarning, Status
from likelihax.inference.bootstrap import bootstrap
from likelihax.inference.check_mle import check_mle
from likelihax.inference.delta import delta
from likelihax.inference.hypotheses import lr_test, wald_test
from likelihax.inference.profile import profile
from likelihax.inference.scores import influence, sandwich
from likelihax.models.gda import GDA
from likelihax.models.logistic import Logistic
from likelihax.models.naive_bayes import NaiveBayes

__all__ = [
    "GDA",
    "Bernoulli",
    "Categorical",
    "Fit",
    "FitError",
    "FitWarning",
    "Gaussian",
    "Logistic",
    "Multinomial",
    "MultivariateGaussian",
    "NaiveBayes",
    "Status",
    "bootstrap",
    "check_mle",
    "delta",
    "firth",
    "fit",
    "fit_batch",
    "fixed",
    "influence",
    "interval",
    "lasso",
    "lr_test",
    "ordered",
    "pad",
    "positive",
    "positive_definite",
    "profile",
    "pseudocounts",
    "ridge",
    "sandwich",
    "simplex",
    "sum_to_zero",
    "wald_test",
]
