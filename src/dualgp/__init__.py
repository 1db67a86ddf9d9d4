"""Sparse Gaussian processes in JAX, trained through their likelihood sites."""
