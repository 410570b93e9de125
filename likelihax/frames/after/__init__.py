"""What a statistician asks of a formula's fit. `FrameFit` has a method for each."""
