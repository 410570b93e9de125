"""From a problem to its outcome: each method's two passes, and the derivatives of the result."""
