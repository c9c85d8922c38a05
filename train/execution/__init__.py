"""Jitted functions and their inputs."""
