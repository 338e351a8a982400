"""Attacks. Each is called as `attack(model, x, y, threat, key=key, target=None)`."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
