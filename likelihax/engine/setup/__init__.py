"""From a fit's arguments to a checked problem and its plan: all that is decided before anything runs."""
