"""From a problem to its outcome: the passes, the finish and the implicit gradient."""
