"""Metrics and logs."""

from ..native import search_path

__path__[:0] = search_path(__name__)
