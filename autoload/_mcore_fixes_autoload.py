"""Imported by mcore_fixes.pth while the interpreter starts, if MCORE_FIXES_AUTOLOAD is set."""

import os
import site
import sys

# The system's site-packages join the path only after this file's own folder has been read. In a
# user install, or a venv that shares them, that is where an image's wrapt is.
_later = [folder for folder in site.getsitepackages() if folder not in sys.path]
sys.path.extend(_later)
try:
    import mcore_fixes  # noqa: F401
except Exception:
    # `site` would print the error and let the job run unfixed.
    if os.environ.get("MCORE_FIXES_STRICT", "").strip().lower() in ("", "0", "false", "no", "off"):
        raise
    import traceback

    traceback.print_exc()
    print(
        "mcore-fixes: the plugin did not load. Reinstall it, or to go on without it, unset "
        "MCORE_FIXES_STRICT or MCORE_FIXES_AUTOLOAD.",
        file=sys.stderr,
        flush=True,
    )
    os._exit(1)  # SystemExit would be reported as a fatal error of the interpreter
finally:
    sys.path[:] = [folder for folder in sys.path if folder not in _later]
