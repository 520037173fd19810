"""The chart as real helm renders it, and its container as a kubelet would start it."""

import json
import os
import re
import subprocess
from pathlib import Path

import yaml

from tests.programs import program

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/chart"
EXAMPLE = ROOT / "docs/examples/kubernetes.yaml"
IMAGE = "registry.example/fastlb:0.3.0"
LOOPBACK = ["--host=127.0.0.1", "--port=0", "--prometheus-host=127.0.0.1", "--prometheus-port=0"]


class HelmError(Exception):
    pass


def helm(*words, kubeconfig=os.devnull, **values):
    """Run helm with these values. It knows of no cluster but the one in `kubeconfig`."""
    command = [program("helm"), *map(str, words), f"--kubeconfig={kubeconfig}", "--values=-"]
    run = subprocess.run(command, input=json.dumps({"image": IMAGE} | values), capture_output=True, text=True)
    if run.returncode:
        raise HelmError(run.stdout + run.stderr)
    return run.stdout


def render(release="fastlb", **values):
    """The objects of a release in the namespace `serving`."""
    return list(yaml.safe_load_all(helm("template", release, CHART, "--namespace=serving", **values)))


def the(kind, objects):
    [found] = [each for each in objects if each["kind"] == kind]
    return found


def pod_spec(objects):
    return the("Deployment", objects)["spec"]["template"]["spec"]


def as_started(pod, namespace="serving", secrets=None):
    """The arguments and the environment of the pod's container. `secrets` maps each Secret's name to its data."""
    [container], secrets, env = pod["containers"], secrets or {}, {}
    for source in container["envFrom"]:
        name, optional = source["secretRef"]["name"], source["secretRef"]["optional"]
        env |= secrets.get(name, {}) if optional else secrets[name]
    for variable in container["env"]:
        match variable:
            case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}}:
                env[variable["name"]] = namespace
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                env[variable["name"]] = secrets[name][key]
            case _:
                env[variable["name"]] = variable["value"]
    return [re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], word) for word in container["args"]], env
