"""Real routers before a whole fleet of modelled engines, in virtual time and from a seed. See docs/testing.md."""
