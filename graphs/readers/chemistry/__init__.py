"""Readers of molecule files."""
