"""The operations, one module for each family. Importing this package fills `OPS`."""

import pkgutil
from importlib import import_module

# These give further forms to operations that the others define, so they come last.
_DERIVED = ["mutation", "numpy_math", "numpy_shapes", "numpy_writes"]

for _family in [module.name for module in pkgutil.iter_modules(__path__) if module.name not in _DERIVED] + _DERIVED:
    import_module(f"{__name__}.{_family}")
