import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def isolated():
    inside = os.environ.get("FASTLB_TEST_NAMESPACE") == os.readlink("/proc/self/ns/pid")
    if not inside:
        pytest.exit("real engines run only in namespaces of their own: use `python -m tests.real`", 2)
