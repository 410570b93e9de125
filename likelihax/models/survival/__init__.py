"""Cox's model, and the risk sets that it sums over."""
