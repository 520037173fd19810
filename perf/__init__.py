"""Load tests, the comparison with other routers, and trace replay."""

import sys
from types import TracebackType

_EXTRAS = {"grpc": "perf,grpc", "smg_grpc_proto": "perf,grpc"}  # Installing the `perf` extra brings all the others.


def _explain(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    """Say how to install a missing package, in place of a traceback."""
    package = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
    if package in ("", "perf", "fastlb"):
        sys.__excepthook__(kind, error, traceback)
    else:
        advice = f"run `pip install '.[{_EXTRAS.get(package, 'perf')}]'` in fastlb's source folder"
        print(f"This command needs {package}: {advice}", file=sys.stderr)


# `python -m perf.X` runs this file before any import of X, and has this first argument only until then.
if sys.argv[:1] == ["-m"]:
    sys.excepthook = _explain
