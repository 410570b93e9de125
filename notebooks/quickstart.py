"""A tour of likelihax, on data that statsmodels and scikit-learn ship.

They are Stanford's heart transplant patients (Miller, 1976), and breast tumours (Wolberg, Street and Mangasarian).
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_breast_cancer
from statsmodels.datasets import heart

import likelihax as lhx

print("1. Your own likelihood: days survived after a heart transplant, some of them censored\n")


def weibull(p, data):
    """One term for each patient: the log-density of a death, or the log-probability of surviving that long."""
    days, died, age = data
    z = (days / (p["scale"] * jnp.exp(p["age"] * (age - 45)))) ** p["shape"]
    return died * jnp.log(p["shape"] * z / days) - z


patients = heart.load().data
survival = lhx.fit(
    weibull,
    {"scale": 100.0, "shape": 1.0, "age": 0.0},  # the starting values
    (patients.survival, patients.censors, patients.age),
    constraints={"scale": lhx.positive(), "shape": lhx.positive()},
)
print(survival.summary())

print("\n2. Two generative classifiers beside logistic regression: is a breast tumour benign?\n")
tumours = load_breast_cancer(as_frame=True)
X = tumours.data[["mean radius", "mean texture", "mean smoothness", "mean concavity", "mean symmetry"]]
train, test = np.split(np.random.default_rng(0).permutation(len(X)), [400])
training = X.iloc[train], tumours.target.iloc[train]
models = {
    "linear discriminant": lhx.GDA("tied"),  # Gaussian classes with one covariance
    "naive Bayes": lhx.NaiveBayes(lhx.Gaussian()),
    "logistic regression": lhx.Logistic(),
}
for name, model in models.items():
    params = lhx.fit(model, None, training).params  # A built-in model needs no starting values.
    wrong = np.sum(model.predict(params, X.iloc[test]) != tumours.target.to_numpy()[test])
    print(f"{name:<20} held-out error {wrong / len(test):.3f} ({wrong} of {len(test)})")

print("\n3. A check of naive Bayes's closed-form estimates against a numerical maximisation\n")
print(lhx.check_mle(models["naive Bayes"], training))

print("\n4. 10,000 bootstrap resamples of the logistic regression, in one call\n")
# A resample is a set of weights: how often it draws each row. `over` says that only the weights differ between fits.
counts = np.random.default_rng(1).multinomial(len(train), np.full(len(train), 1 / len(train)), size=10_000)
seconds = []
for _ in range(2):
    started = time.perf_counter()
    resamples = jax.block_until_ready(lhx.fit_batch(lhx.Logistic(), None, training, weights=counts, over="weights"))
    seconds.append(time.perf_counter() - started)
print(resamples.summary())
print(f"\nThey took {seconds[1]:.2f} s, and {seconds[0]:.1f} s the first time, with compilation.")
