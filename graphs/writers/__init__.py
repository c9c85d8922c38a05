"""Writes predictions and embeddings incrementally. An output file appears only when it is complete."""
