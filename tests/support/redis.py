"""A real Redis server on loopback, which keeps nothing unless it is told to save."""

import socket
import subprocess

from perf.process import free_port
from tests.programs import program

from .waiting import wait_until


class RedisServer:
    def __init__(self, folder, *flags, tls=False, cluster=False):
        # This socket never listens. It keeps other tests from taking the port while the server is down.
        self._placeholder = socket.socket()
        self._placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._placeholder.bind(("127.0.0.1", 0))
        self.port = self._placeholder.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        ports = ("--port", 0, "--tls-port", self.port) if tls else ("--port", self.port)
        if cluster:
            self.bus_port = free_port()
            flags += ("--cluster-enabled", "yes", "--cluster-port", self.bus_port, "--cluster-config-file", self.port)
        flags = (*ports, "--bind", "127.0.0.1", "--dir", folder, "--save", "", *flags)
        self._command = [program("redis-server"), *map(str, flags)]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self._placeholder.close()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._listens, pause=0.005)

    def _listens(self):
        assert self.process.poll() is None, "redis-server has ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()
