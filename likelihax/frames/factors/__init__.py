"""One factor of a formula: its columns, its Python, what it learns, and its values."""
