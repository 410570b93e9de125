"""Models of y given x, through scores that are linear in the parameters."""
