"""The version of mcore-fixes."""

__version__ = "0.3.0"
