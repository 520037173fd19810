"""The two judges of sickness: probes, and the comparison of each worker with its peers."""

from ...compiled import search_path

__path__[:0] = search_path(__name__)
