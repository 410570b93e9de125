"""Latent variables in any likelihood, integrated out by Laplace's approximation."""
