"""Resolves a path, URL or archive to local files."""
