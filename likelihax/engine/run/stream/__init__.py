"""Data that are read a chunk at a time."""
