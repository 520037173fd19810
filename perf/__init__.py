"""Load tests, the comparison with other routers, and trace replay."""
