"""The value, the gradient and the Hessian at a point."""
