"""The `everkernel` command. Every module of this package is private."""

from importlib import metadata as _metadata

__version__ = _metadata.version("everkernel")
