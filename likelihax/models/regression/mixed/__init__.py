"""Random effects: for any likelihood, and in the predictors of a regression."""
