"""Called while the interpreter starts: by mcore_fixes.pth, and from 3.15 by mcore_fixes.start."""

import os
import site
import sys


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def load() -> None:
    if not _is_set("MCORE_FIXES_AUTOLOAD"):
        return
    # The system's site-packages join the path only after this file's own folder has been read. In
    # a user install, or a venv that shares them, that is where an image's wrapt is.
    later = [folder for folder in site.getsitepackages() if folder not in sys.path]
    sys.path.extend(later)
    try:
        import mcore_fixes  # noqa: F401
    except Exception:
        if not _is_set("MCORE_FIXES_STRICT"):
            raise  # `site` prints the error, and lets the job run unfixed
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
        sys.path[:] = [folder for folder in sys.path if folder not in later]
