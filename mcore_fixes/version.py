"""The version of mcore-fixes."""

__version__ = "0.4.0"
