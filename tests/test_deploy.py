"""What can be checked of deploy/ with no cluster and no container runtime."""

import json
import re
import tomllib
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tokenloom.engine.plan.targets import Target
from tokenloom.server.cli import build_parser
from tokenloom.server.cli.config_file import apply_config

ROOT = Path(__file__).parents[1]
MANIFESTS = sorted((ROOT / "deploy/kubernetes").glob("*.yaml"))


def validate(resource):
    kubernetes_validate.validate(resource, kubernetes_validate.utils.latest_version(), strict=True)


@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.stem)
def test_a_manifest_is_valid_and_agrees_with_the_server(path):
    workload, *others, service = yaml.safe_load_all(path.read_text())
    if group := workload["spec"].get("leaderWorkerTemplate"):  # its schema is not Kubernetes' own
        pods, hosts = [group["leaderTemplate"], group["workerTemplate"]], group["size"]
        others += [{"apiVersion": "v1", "kind": "PodTemplate", "template": pod} for pod in pods]
    else:
        pods, hosts, others = [workload["spec"]["template"]], 1, [workload, *others]
    for resource in *others, service:
        validate({"metadata": {"name": "unnamed"}} | resource)

    selected = [
        p for p in pods if p.get("metadata", {}).get("labels") == service["spec"]["selector"]
    ]
    assert selected == pods[:1]
    for pod in pods:
        (container,) = pod["spec"]["containers"]
        arguments = [re.sub(r"\$\(\w+\)", "1", argument) for argument in container["args"]]
        settings = apply_config(vars(build_parser().parse_args(arguments)))
        pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
        assert pod["spec"]["terminationGracePeriodSeconds"] > pause + settings["drain_seconds"] + 5
        if chips := container["resources"]["limits"].get("google.com/tpu"):
            assert chips * hosts == Target.named(settings["slice"]).size


def test_the_image_has_every_package_and_a_command_that_parses():
    dockerfile = (ROOT / "deploy/Dockerfile").read_text()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    copied = {name for line in re.findall(r"COPY (.*) \S+", dockerfile) for name in line.split()}
    assert copied >= {*project["tool"]["setuptools"]["package-dir"].values(), "README.md"}
    assert {"tpu", "cuda", "cpu"} <= project["project"]["optional-dependencies"].keys()
    command = json.loads(re.search(r"CMD (.*)", dockerfile)[1])
    assert build_parser().parse_args(command).host == "0.0.0.0"
