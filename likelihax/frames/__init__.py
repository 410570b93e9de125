"""From a formula and a data frame to a model's data, and the fit of a frame."""
