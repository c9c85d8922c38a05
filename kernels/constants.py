"""Constants of the model's equations. Unlike `numerics.py`, this module can be imported without JAX."""

NORM_EPSILON = 1e-5
