"""The `Fit`, with its tables and intervals."""
