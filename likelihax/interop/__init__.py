"""scikit-learn estimators, and saving."""
