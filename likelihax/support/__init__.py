"""Input conversion, pytrees, small linear algebra and tables. Nothing here knows about likelihoods."""
