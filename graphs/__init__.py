"""Readers, featurizers, splits and batching: everything that happens on the host."""

import lazy_loader

from shardgraph.common.errors import InputError as InputError

# The other exports are listed in __init__.pyi and load on first use, so that `--help` imports no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__ += ["InputError"]
