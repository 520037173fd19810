"""A router whose standard error nobody reads."""

import re
import subprocess
import sys

import pytest

PROGRAM = """
import logging, sys
from fastlb.telemetry import stderr
from fastlb.telemetry.log import logging_to

stderr._LAST_LINES_SECS = float(sys.argv[2])
with logging_to(sys.argv[1] or None, None):
    for _ in range(1000):
        logging.getLogger("fastlb.relay").warning("x" * 10_000)
    print(stderr.LINES["dropped"], flush=True)
"""


def start(level, patience):
    command = [sys.executable, "-c", PROGRAM, level, str(patience)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("level", ["info", ""])
def test_full_pipe_holds_up_neither_logging_nor_the_exit(level):
    with start(level, 0.05) as process:
        assert int(process.stdout.readline()) > 0
        assert process.wait(30) == 0


def test_every_line_is_written_or_counted():
    with start("info", 30) as process:
        dropped = int(process.stdout.readline())
        output = process.stderr.read()
    assert output.count("x" * 10_000 + "\n") + dropped == 1000
    assert sum(map(int, re.findall(r"WARNING (\d+) log lines were dropped", output))) == dropped > 0
