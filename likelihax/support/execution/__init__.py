"""How array code runs: traced, compiled in parts, in NumPy, and on several cores."""
