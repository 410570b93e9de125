"""Maximum likelihood on JAX: one fit or thousands in a compiled call, each with a verdict."""

import os as _os
import typing as _typing

import jax as _jax

from likelihax.comparison.blend import blend, conditional
from likelihax.comparison.compare import compare
from likelihax.comparison.pictures import plot_densities, plot_regions
from likelihax.comparison.shifts import Shift
from likelihax.comparison.twin import twin
from likelihax.densities.binomial import Bernoulli
from likelihax.densities.categorical import Categorical
from likelihax.densities.censoring import between, censored
from likelihax.densities.columns import Columns
from likelihax.densities.exponential import Exponential
from likelihax.densities.families import family, hurdle, truncated, zero_inflated
from likelihax.densities.gamma import Gamma
from likelihax.densities.gaussian import Gaussian
from likelihax.densities.gmrf import gmrf_logpdf
from likelihax.densities.multinomial import Multinomial
from likelihax.densities.multivariate import MultivariateGaussian
from likelihax.densities.poisson import Poisson
from likelihax.engine.data.padding import pad
from likelihax.engine.parameters.constraints import (
    fixed,
    interval,
    ordered,
    positive,
    positive_definite,
    simplex,
    sum_to_zero,
)
from likelihax.engine.parameters.penalties import firth, lasso, pseudocounts, ridge
from likelihax.engine.results.fit import Fit
from likelihax.engine.run.batch.fit_batch import fit_batch
from likelihax.engine.run.fit import fit
from likelihax.engine.run.stream.fit_stream import fit_stream
from likelihax.engine.solvers.minibatch import minibatch
from likelihax.engine.status import FitError, FitWarning, Status
from likelihax.frames.fit_frame import fit_frame
from likelihax.frames.table import table
from likelihax.inference.bootstrap import bootstrap
from likelihax.inference.calibration import calibrate
from likelihax.inference.check_mle import check_mle
from likelihax.inference.contour import contour
from likelihax.inference.delta import delta
from likelihax.inference.hypotheses import lr_test, wald_test
from likelihax.inference.influence import influence
from likelihax.inference.neyman import neyman_interval
from likelihax.inference.profile import profile
from likelihax.inference.ratios import bootstrap_test
from likelihax.inference.robust import sandwich
from likelihax.inference.score_test import score_test
from likelihax.interop.saving import load, save
from likelihax.models.generative.gda import GDA
from likelihax.models.generative.naive_bayes import NaiveBayes
from likelihax.models.generative.semi_supervised import semi_supervised
from likelihax.models.laplace.model import laplace
from likelihax.models.latent.hmm import HMM
from likelihax.models.latent.mixture import Mixture
from likelihax.models.linear.crf import CRF
from likelihax.models.linear.maxent import MaxEnt
from likelihax.models.linear.softmax import Softmax
from likelihax.models.regression.glm import GLM
from likelihax.models.regression.logistic import Logistic
from likelihax.models.regression.mixed.marginal import marginal
from likelihax.models.regression.ordinal import Ordinal
from likelihax.models.regression.regression import Regression
from likelihax.models.shares import class_shares, estimate_prior
from likelihax.models.survival.cox import Cox
from likelihax.support.extras import optional as _optional
from likelihax.support.inputs.grouped import grouped
from likelihax.support.inputs.sequences import sequences
from likelihax.support.inputs.sparse import sparse

if _typing.TYPE_CHECKING:
    from likelihax.interop.estimators import Classifier as Classifier
    from likelihax.interop.estimators import Regressor as Regressor

__version__ = "0.3.0"

# Seven digits are too few for a date, or for the difference of two log-likelihoods.
if "JAX_ENABLE_X64" not in _os.environ:
    _jax.config.update("jax_enable_x64", True)

__all__ = [
    "CRF",
    "GDA",
    "GLM",
    "HMM",
    "Bernoulli",
    "Categorical",
    "Classifier",
    "Columns",
    "Cox",
    "Exponential",
    "Fit",
    "FitError",
    "FitWarning",
    "Gamma",
    "Gaussian",
    "Logistic",
    "MaxEnt",
    "Mixture",
    "Multinomial",
    "MultivariateGaussian",
    "NaiveBayes",
    "Ordinal",
    "Poisson",
    "Regression",
    "Regressor",
    "Shift",
    "Softmax",
    "Status",
    "between",
    "blend",
    "bootstrap",
    "bootstrap_test",
    "calibrate",
    "censored",
    "check_mle",
    "class_shares",
    "compare",
    "conditional",
    "contour",
    "delta",
    "estimate_prior",
    "family",
    "firth",
    "fit",
    "fit_batch",
    "fit_frame",
    "fit_stream",
    "fixed",
    "gmrf_logpdf",
    "grouped",
    "hurdle",
    "influence",
    "interval",
    "laplace",
    "lasso",
    "load",
    "lr_test",
    "marginal",
    "minibatch",
    "neyman_interval",
    "ordered",
    "pad",
    "plot_densities",
    "plot_regions",
    "positive",
    "positive_definite",
    "profile",
    "pseudocounts",
    "ridge",
    "sandwich",
    "save",
    "score_test",
    "semi_supervised",
    "sequences",
    "simplex",
    "sparse",
    "sum_to_zero",
    "table",
    "truncated",
    "twin",
    "wald_test",
    "zero_inflated",
]


def __getattr__(name: str) -> _typing.Any:
    """The estimators subclass scikit-learn's, which is optional and slow to import."""
    if name not in ("Classifier", "Regressor"):
        raise AttributeError(f"module 'likelihax' has no attribute {name!r}")
    try:
        from likelihax.interop import estimators
    except ModuleNotFoundError:  # `help` and `import *` must still work, so the error waits for the call.
        return lambda *_, **__: _optional("sklearn")
    return getattr(estimators, name)
