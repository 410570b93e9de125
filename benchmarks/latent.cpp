// The three models of latent.py, for TMB.
#include <TMB.hpp>

template <class Type>
Type objective_function<Type>::operator()() {
  DATA_STRING(model);
  DATA_VECTOR(y);
  DATA_SPARSE_MATRIX(laplacian);
  DATA_SPARSE_MATRIX(identity);
  PARAMETER(level);
  PARAMETER(log_sigma);
  PARAMETER(free_third);
  PARAMETER_VECTOR(u);
  Type sigma = exp(log_sigma), loss = 0;
  int n = y.size();
  if (model == "lattice") {
    Eigen::SparseMatrix<Type> precision = (laplacian + exp(2 * free_third) * identity) / (sigma * sigma);
    loss += density::GMRF(precision)(u);
  } else {
    Type phi = 2 * invlogit(free_third) - 1;
    loss -= dnorm(u(0), Type(0), sigma / sqrt(1 - phi * phi), true);
    for (int t = 1; t < n; t++) loss -= dnorm(u(t), phi * u(t - 1), sigma, true);
  }
  for (int t = 0; t < n; t++) {
    if (model == "volatility") loss -= dnorm(y(t), Type(0), exp((level + u(t)) / 2), true);
    else loss -= dpois(y(t), exp(level + u(t)), true);
  }
  return loss;
}
