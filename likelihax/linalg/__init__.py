"""Design blocks, and information matrices whose structure spares them from being dense."""
