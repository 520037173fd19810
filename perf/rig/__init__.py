"""Stand-in workers, a client and a bare relay, in C, so that one core of load can keep a router busy. Linux only."""
