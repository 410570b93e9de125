"""Families of distributions, each written once for a whole set of classes."""
