"""The default policy, which chooses by cached prefix and queued work. Start with policy.py and placer.py."""

from ...compiled import search_path

__path__[:0] = search_path(__name__)
