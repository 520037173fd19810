"""The program of a stream process. It is run by its path, so that fastlb's __init__ does not import the router."""

import os
import signal
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

if __name__ == "__main__":
    # These signals often go to a whole process group, and the router needs this process while it drains.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    package = sys.modules["fastlb"] = module_from_spec(ModuleSpec("fastlb", None, is_package=True))
    package.__path__.append(os.path.dirname(os.path.dirname(__file__)))

    from fastlb.streams.forwarder import Forwarder

    Forwarder(*map(int, sys.argv[1:])).run()
