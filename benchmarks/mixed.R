# Rscript mixed.R package family formula rows.csv results.csv: one fit with its errors for each value of the column `set`.
arguments <- commandArgs(trailingOnly = TRUE)
package <- arguments[1]; family <- arguments[2]; formula <- as.formula(arguments[3])
suppressWarnings(suppressMessages(library(package, character.only = TRUE)))
rows <- read.csv(arguments[4], stringsAsFactors = TRUE)

fit <- function(own) {
  if (package == "glmmTMB") return(glmmTMB(formula, own, family))
  if (family == "gaussian") lmer(formula, own, REML = FALSE) else glmer(formula, own, family)
}
measure <- function(own) {
  seconds <- system.time(gcFirst = FALSE, found <- try(silent = TRUE, suppressMessages(suppressWarnings({
    fitted <- fit(own)
    vcov(fitted)
  }))))[["elapsed"]]
  c(seconds = seconds, loglik = if (inherits(found, "try-error")) NA else as.numeric(logLik(fitted)))
}
sets <- split(rows, rows$set)
invisible(measure(head(sets[[1]], 2000)))  # R loads its methods on the first call.
write.csv(t(sapply(sets, measure)), arguments[5], row.names = FALSE)
