"""What the other packages stand on. Nothing here knows about likelihoods."""
