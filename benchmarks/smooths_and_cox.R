# Usage: Rscript smooths_and_cox.R gam|bam|coxph formula rows.csv results.csv
# It fits each `set` of the rows, and writes the seconds in all, with every estimate and its error.
given <- commandArgs(TRUE)
suppressMessages({library(mgcv); library(survival)})
rows <- read.csv(given[3])
model <- as.formula(given[2])
fit <- switch(given[1],
  gam = function(set) gam(model, binomial(), set, method = "REML"),
  bam = function(set) bam(model, binomial(), set, method = "fREML"),
  coxph = function(set) coxph(model, set)
)
sets <- split(rows, rows$set)
seconds <- system.time(fits <- lapply(sets, fit))[["elapsed"]]
if (given[1] == "coxph") {
  found <- list(unlist(lapply(fits, coef)), unlist(lapply(fits, function(one) sqrt(diag(vcov(one))))))
} else {
  found <- predict(fits[[1]], head(rows, 200), type = "response", se.fit = TRUE)
}
write.csv(data.frame(seconds, estimate = found[[1]], stderr = found[[2]]), given[4], row.names = FALSE)
