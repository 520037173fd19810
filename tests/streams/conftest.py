import pytest


@pytest.fixture
def stream_processes():
    """Every router that these tests deploy has one stream process."""
    return 1
