"""Replays a request trace through routers, against simulated workers, to compare their routing."""
