"""The version of the rules by which data is read, typed and split."""

DATA_VERSION = 3
"""The default of `data.version`. Increment it when a file that was accepted gives other graphs, labels or splits, and
keep the previous rule for lower versions, because stored runs must still find the data that they were trained on."""
