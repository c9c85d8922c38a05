"""Data structures that readers produce and later stages consume."""
