"""Finds the programs that tests/programs.txt lists."""

import os
import shutil
import sys

import pytest


def program(name):
    """The path of a program. Where it is missing the test is skipped, except under CI, which must run every test."""
    path = shutil.which(name, path=f"{sys.prefix}/programs/bin") or shutil.which(name)
    if not path:
        end = pytest.fail if os.environ.get("CI") else pytest.skip
        end(f"{name} is not installed: put it on PATH, or install micromamba and run `make programs`")
    return path
