"""One regression on any family: its core, the models that are views of it, and their effects for levels."""
