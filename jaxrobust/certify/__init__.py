"""Certificates: claims of robustness that hold, either always or with a stated confidence."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
