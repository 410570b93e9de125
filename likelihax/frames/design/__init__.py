"""From the factors of a frame to a model's data: its rows, matrices, random terms and groups."""
