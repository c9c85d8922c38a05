"""Readers of datasets that consist of several files."""
