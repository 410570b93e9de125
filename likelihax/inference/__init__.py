"""Intervals, tests and checks that follow a fit."""
