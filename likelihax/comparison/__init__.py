"""Generative classifiers beside their discriminative counterparts."""
