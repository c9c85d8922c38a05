"""The device mesh, the sharded matrix product, and multi-process coordination."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
