"""Models with hidden classes."""
