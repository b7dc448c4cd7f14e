# Times one package on a Poisson model with a random intercept. Arguments: the package, and a CSV file.
# Prints the log-likelihood, and the seconds for a fit, a refit to resampled groups and one to simulated counts.
arguments <- commandArgs(trailingOnly = TRUE)
suppressMessages(library(arguments[1], character.only = TRUE))
rows <- read.csv(arguments[2])
model <- y ~ x0 + x1 + x2 + (1 | g)
seconds <- function(call) system.time(call)[["elapsed"]]

# A refit starts at the estimate and makes no errors.
if (arguments[1] == "glmmTMB") {
  fit_to <- function(rows) glmmTMB(model, rows, poisson)
  refit_to <- function(rows) {
    glmmTMB(model, rows, poisson, se = FALSE, start = list(beta = fixef(fit)$cond, theta = getME(fit, "theta")))
  }
} else {
  fit_to <- function(rows) glmer(model, rows, poisson)
  refit_to <- function(rows) {
    start <- list(fixef = fixef(fit), theta = getME(fit, "theta"))
    glmer(model, rows, poisson, start = start, control = glmerControl(calc.derivs = FALSE, nAGQ0initStep = FALSE))
  }
}

took <- min(seconds(fit <- fit_to(rows)), seconds(fit_to(rows)))
set.seed(0)
members <- split(seq_len(nrow(rows)), rows$g)
pairs <- replicate(3, {
  drawn <- sample(members, replace = TRUE)
  resampled <- transform(rows[unlist(drawn), ], g = rep(seq_along(drawn), lengths(drawn)))
  seconds(refit_to(resampled))
})
parametric <- sapply(simulate(fit, 3), function(counts) seconds(refit_to(transform(rows, y = counts))))
cat(format(c(logLik(fit), took, mean(pairs), mean(parametric)), digits = 15))
