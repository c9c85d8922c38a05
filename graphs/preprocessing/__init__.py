"""The stages that turn records into a dataset."""
