"""Classifiers with a density for each class."""
