"""The layout of the parameters, their constraints and penalties, and the transform to free coordinates."""
