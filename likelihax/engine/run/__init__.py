"""The entry points, and the programs that they run."""
