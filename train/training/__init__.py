"""The setup and the loop of one training run."""
