"""Clients and helpers that the black-box tests share."""

from .answers import (
    BODIES,
    CHAT,
    GENERATE,
    STREAMED,
    STREAMING_PATHS,
    error_message,
    essence,
    expected_text,
    is_whole,
    sampling,
)
from .client import Client, Connection, Reply, bearer, request_bytes, tell
from .deployment import Deployment
from .waiting import stays_pending, until

__all__ = [
    "BODIES",
    "CHAT",
    "GENERATE",
    "STREAMED",
    "STREAMING_PATHS",
    "Client",
    "Connection",
    "Deployment",
    "Reply",
    "bearer",
    "error_message",
    "essence",
    "expected_text",
    "is_whole",
    "request_bytes",
    "sampling",
    "stays_pending",
    "tell",
    "until",
]
