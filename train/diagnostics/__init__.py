"""Checks of a config and of the hardware before training."""
