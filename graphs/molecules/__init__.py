"""Featurization of molecules with RDKit."""
