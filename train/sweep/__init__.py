"""Hyperparameter sweeps. Each trial is a run, or an experiment, in a subdirectory of the sweep's directory."""
