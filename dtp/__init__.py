"""Pretrain, evaluate and study Diffusion Transformer Policies."""

import lazy_loader

# The names in `__init__.pyi` are imported on first use, so that `dtp --help` and simulators do not pay for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
