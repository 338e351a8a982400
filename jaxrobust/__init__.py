"""Attack, harden and certify classifiers, in JAX."""

import lazy_loader

# The names in __init__.pyi load on first use, so that `jaxrobust --help` does not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

__version__ = "0.1.0"
