# Rscript latent.R compile FOLDER prints the seconds that the template in that folder takes to compile.
# Rscript latent.R MODEL FOLDER fits each row of its series.csv, and writes seconds and log-likelihoods to results.csv.
suppressMessages({library(TMB); library(Matrix)})
arguments <- commandArgs(TRUE)
model <- arguments[1]
setwd(arguments[2])
if (model == "compile") {
  seconds <- system.time(compile("latent.cpp", framework = "TMBad"))[["elapsed"]]
  write.csv(data.frame(seconds), "results.csv", row.names = FALSE)
  quit()
}
dyn.load(dynlib("latent"))
series <- matrix(scan("series.csv", sep = ",", quiet = TRUE), length(readLines("series.csv")), byrow = TRUE)
side <- if (model == "lattice") sqrt(ncol(series)) else 2
line <- crossprod(diff(Diagonal(side)))
general <- function(matrix) as(as(matrix, "generalMatrix"), "TsparseMatrix")
data <- list(
  model = model,
  laplacian = general(kronecker(line, Diagonal(side)) + kronecker(Diagonal(side), line)),
  identity = general(Diagonal(side^2))
)
start <- if (model == "lattice") list(level = 0, log_sigma = 0, free_third = log(0.5)) else
  list(level = 0, log_sigma = log(0.3), free_third = qlogis(0.9))
fit <- function(y) {
  began <- proc.time()[["elapsed"]]
  objective <- MakeADFun(c(data, list(y = y)), c(start, list(u = 0 * y)), random = "u", DLL = "latent", silent = TRUE)
  best <- suppressWarnings(nlminb(objective$par, objective$fn, objective$gr))
  sdreport(objective)
  c(seconds = proc.time()[["elapsed"]] - began, loglik = -best$objective)
}
invisible(fit(series[1, ]))  # R loads and compiles its own code at the first call.
write.csv(t(apply(series, 1, fit)), "results.csv", row.names = FALSE)
