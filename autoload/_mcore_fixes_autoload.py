"""Imported by mcore_fixes.pth while the interpreter starts, if MCORE_FIXES_AUTOLOAD is set."""

import site
import sys

# The system's site-packages join the path only after this file's own folder has been read. In a
# user install, or a venv that shares them, that is where an image's wrapt is.
_later = [folder for folder in site.getsitepackages() if folder not in sys.path]
sys.path.extend(_later)
try:
    import mcore_fixes  # noqa: F401
finally:
    sys.path[:] = [folder for folder in sys.path if folder not in _later]
