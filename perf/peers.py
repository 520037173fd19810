"""The routers that fastlb is compared with. `python -m perf.peers` installs each in its own venv under .peers/."""

import fcntl
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

HOME = Path(__file__).resolve().parent.parent / ".peers"


@dataclass(frozen=True)
class Peer:
    package: str
    version: str
    arguments: tuple[str, ...]  # The venv's Python is run with these.


PEERS = {
    "sglang-router": Peer("sglang-router", "0.3.2", ("-m", "sglang_router.launch_router")),
    "smg": Peer("smg", "1.13.0", ("-m", "smg.launch_router")),
    "mini-lb": Peer("sglang-router", "0.3.2", ("-m", "sglang_router.launch_router", "--mini-lb")),
}


def install(peer: Peer) -> Path:
    """Return the Python of the peer's venv. The venv is made on first use."""
    venv = HOME / f"{peer.package}-{peer.version}"
    python, complete = venv / "bin" / "python", venv / "complete"
    HOME.mkdir(exist_ok=True)
    with (HOME / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            print(f"installing {peer.package} {peer.version} in {venv}", file=sys.stderr)
            subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
            pip = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
            subprocess.run([python, *pip, f"{peer.package}=={peer.version}"], check=True)
            complete.touch()
    return python


def command(name: str) -> list[str]:
    """Install the peer if need be, and return its command. The caller appends flags, `listen_flags` among them."""
    return [str(install(PEERS[name])), *PEERS[name].arguments]


def listen_flags(port: int, metrics_port: int) -> list[str]:
    """These flags keep a router on loopback, since the peers listen on every interface by default."""
    return f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {metrics_port}".split()


if __name__ == "__main__":
    for name in PEERS:
        print(f"{name}: {' '.join(command(name))}")
