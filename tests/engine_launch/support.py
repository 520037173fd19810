import asyncio
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from tests.support import until


class Launcher:
    """A running `fastlb-up`, with all that it has written so far."""

    def __init__(self, process):
        self.process, self.output = process, ""
        self._reading = asyncio.create_task(self._read())

    async def _read(self):
        while data := await self.process.stdout.read(1 << 16):
            self.output += data.decode()

    async def says(self, text):
        await until(lambda: text in self.output or self._reading.done())
        assert text in self.output

    async def exit_code(self):
        """This also waits for the launcher's heir, which writes to the same pipe."""
        await self._reading
        return await self.process.wait()

    async def stop(self):
        self.process.terminate()
        assert await self.exit_code() == 0, self.output


@asynccontextmanager
async def launch(*flags):
    metrics = [] if "--join" in flags else ["--prometheus-port", 0]
    command = map(str, [sys.executable, "-m", "engine_launch", "--model", "M", *metrics, *flags])
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
    launcher = Launcher(await asyncio.create_subprocess_exec(*command, **pipes))
    try:
        yield launcher
    finally:
        if launcher.process.returncode is None:
            launcher.process.kill()
        await launcher.exit_code()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
