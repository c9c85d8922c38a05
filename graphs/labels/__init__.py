"""Targets, task inference and splits."""
