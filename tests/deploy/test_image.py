"""What can be checked of the Dockerfile without a container engine."""

import json
import re
import tomllib

from tests.support import GENERATE
from tests.support.process import Command

from .chart import LOOPBACK, ROOT

DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_it_has_every_extra_that_a_router_can_use():
    extras = re.search(r"ARG EXTRAS=(.*)", DOCKERFILE)[1].split(",")
    assert set(extras) == PROJECT["project"]["optional-dependencies"].keys() - {"dev", "perf"}


def test_it_copies_all_that_the_install_reads():
    packages = {name.rstrip("*") for name in PROJECT["tool"]["setuptools"]["packages"]["find"]["include"]}
    copied = {name for line in re.findall(r"(?m)^COPY ([^-].*) \S+$", DOCKERFILE) for name in line.split()}
    let_in = set(re.findall(r"!(.*)", (ROOT / "deploy/Dockerfile.dockerignore").read_text()))
    assert copied == let_in == {"pyproject.toml", "setup.py", PROJECT["project"]["readme"], *packages}


async def test_a_containers_arguments_override_those_of_the_entry_point(cluster):
    _, *flags = json.loads(re.search(r"ENTRYPOINT (.*)", DOCKERFILE)[1])
    async with Command.run(*flags, *LOOPBACK, "--worker-urls", (await cluster.start()).url) as router:
        await router.ready()
        assert router.url.startswith("http://127.0.0.1:")
        assert (await router.post("/generate", GENERATE)).status == 200
