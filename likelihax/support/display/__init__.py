"""Tables, plots and progress bars, from plain values."""
