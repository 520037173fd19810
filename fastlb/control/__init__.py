"""The endpoints that the router answers itself, or passes to workers outside the generation path."""
