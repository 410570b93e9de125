"""The methods that search for a maximum. None of them decides whether it found one."""
