"""Formulas and scikit-learn. They take frames and text labels, and return NumPy."""
