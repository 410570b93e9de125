"""Run the named cases, or all. Each has a process of its own, so that compile time and peak memory are its own."""

import argparse
import os
import platform
import subprocess
import sys

import jax

from benchmarks import (
    absorbed,
    after_the_fit,
    batches,
    bounds,
    cliffs,
    curves,
    exact,
    first_calls,
    first_hour,
    hidden,
    latent,
    levels,
    mixed,
    regression,
    simulation,
    smooths_and_cox,
    tall,
    text,
    verdicts,
    wide,
)

CASES = {
    case.__name__: case
    for case in (
        first_calls.first_fit,
        first_calls.repeated_fit,
        first_hour.first_hour,
        batches.single_fit,
        batches.logistic,
        batches.separated,
        batches.weibull,
        batches.shared_design,
        batches.negative_binomial,
        bounds.toys,
        bounds.mixed_on_a_bound,
        regression.first_regression,
        regression.zero_inflated,
        regression.censored,
        after_the_fit.coverage,
        after_the_fit.first_questions,
        after_the_fit.memory_of_questions,
        mixed.mixed_binomial,
        mixed.mixed_batch,
        mixed.insteval,
        mixed.mixed_growth,
        mixed.mixed_maxima,
        cliffs.maximal_model,
        cliffs.gravity,
        cliffs.unequal_mixed_groups,
        cliffs.mixed_bootstrap,
        cliffs.wide_questions,
        exact.rare_pairs,
        exact.within_and_between,
        latent.latent,
        latent.latent_growth,
        smooths_and_cox.smooths,
        smooths_and_cox.cox,
        smooths_and_cox.cox_batch,
        smooths_and_cox.smooths_and_cox_growth,
        simulation.unified_coverage,
        simulation.cls_limit,
        simulation.first_contour,
        levels.levels,
        levels.cost_of_adjusting,
        wide.wide_factor,
        absorbed.absorbed_least_squares,
        absorbed.absorbed_poisson,
        wide.unequal_groups,
        tall.tall_logistic,
        tall.tall_generative,
        tall.more_rows,
        tall.more_fits,
        tall.stream,
        text.naive_bayes,
        text.ridge_logistic,
        hidden.mixture,
        hidden.hmm,
        hidden.hmm_of_columns,
        hidden.long_chain,
        hidden.tagger,
        curves.learning_curves,
        curves.ng_jordan,
        curves.experiments,
        curves.first_text_curves,
        verdicts.separation,
        verdicts.nist,
    )
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="case", help=", ".join(CASES))
    parser.add_argument("--float32", action="store_true", help="fit with x64 off; the targets are set for float64")
    arguments = parser.parse_args()
    names, flags = arguments.cases or list(CASES), ["--float32"] * arguments.float32
    if unknown := set(names) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    if len(names) > 1:
        print(f"Python {platform.python_version()}, jax {jax.__version__}, {os.cpu_count()} cores", flush=True)
        return max(subprocess.run([sys.executable, "-m", "benchmarks", name, *flags]).returncode for name in names)
    jax.config.update("jax_enable_x64", not arguments.float32)
    case = CASES[names[0]]
    print(f"\n{case.__doc__} [{jax.devices()[0].device_kind}, {jax.dtypes.canonicalize_dtype(float)}]")
    return 0 if case() else 1


sys.exit(main())
