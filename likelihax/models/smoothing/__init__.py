"""Smooths: a Gaussian prior on some coefficients, whose strength the data choose."""
