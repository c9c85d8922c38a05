"""Parsing and validation that several readers use."""
