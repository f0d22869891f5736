"""Robot demonstrations, from other people's formats to shards to training batches."""

import lazy_loader

# The names in `__init__.pyi` are imported on first use, so that a policy does not pay for Lightning or TFDS.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
