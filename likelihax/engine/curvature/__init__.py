"""What the Hessian says at one point, with or without forming it."""
