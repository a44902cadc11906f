"""The Helm chart lints, and renders manifests that Kubernetes' schemas and our command accept."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.server import Server

CHART = Path(__file__).parents[2] / "deploy/helm/tgi-trtllm"
EVERYTHING = {
    "gpus": 4,
    "image": {"tag": 20261225},
    "podAnnotations": {"prometheus.io/scrape": "false"},
    "model": {"id": "org/model", "revision": 1234567, "tokenizerName": "org/tokenizer"},
    "args": ["--payload-limit", 20000000],
    "env": [{"name": "LOG_LEVEL", "value": "warn"}],
    "apiKey": {"secretName": "keys"},
    "hubToken": {"secretName": "hub"},
    "cache": {"persistent": True, "storageClassName": "shared"},
    "autoscaling": {"enabled": True},
    "shutdown": {"graceSeconds": 300},
    "strategy": {"type": "Recreate"},
    "nodeSelector": {"gpu": "h100"},
    "extraVolumes": [{"name": "engines", "hostPath": {"path": "/engines"}}],
    "extraVolumeMounts": [{"name": "engines", "mountPath": "/engines"}],
}

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm")


def helm(*arguments, values):
    command = ["helm", *arguments, CHART, "--values", "-"]
    result = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def render(values):
    manifests = yaml.safe_load_all(helm("template", "llm", values=values))
    return {manifest["kind"]: manifest for manifest in manifests}


def test_it_lints_and_fits_the_schemas(tmp_path):
    manifests = tmp_path / "manifests.yaml"
    for values in ({}, EVERYTHING):
        helm("lint", "--strict", values=values)
    manifests.write_text("".join(helm("template", "llm", values=v) for v in ({}, EVERYTHING)))
    command = [Path(sys.executable).with_name("kubernetes-validate"), "--strict", manifests]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_values_reach_the_manifests():
    manifests = render(EVERYTHING | {"podMonitor": {"enabled": True, "labels": {"team": "a"}}})
    deployment = manifests["Deployment"]["spec"]
    pod = deployment["template"]["spec"]
    [container] = pod["containers"]
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}

    assert container["resources"]["limits"] == {"nvidia.com/gpu": 4}
    assert {"--num-shard=4", "--graceful-termination-timeout=300"} < set(container["args"])
    assert "--revision=1234567" in container["args"]
    assert container["image"] == "tgi-trtllm:20261225"
    assert container["args"][-2:] == ["--payload-limit", "20000000"]
    assert pod["terminationGracePeriodSeconds"] == 5 + 300 + 10
    assert mounted["/dev/shm"]["emptyDir"] == {"medium": "Memory", "sizeLimit": "16Gi"}
    claim = manifests["PersistentVolumeClaim"]["metadata"]["name"]
    assert mounted["/data"]["persistentVolumeClaim"] == {"claimName": claim}
    [metric] = manifests["HorizontalPodAutoscaler"]["spec"]["metrics"]
    assert metric["pods"]["metric"]["name"] == "tgi_queue_size"
    assert "replicas" not in deployment
    assert manifests["PodMonitor"]["metadata"]["labels"]["team"] == "a"


def test_an_annotation_replaces_the_charts_own():
    text = helm("template", "llm", values=EVERYTHING)
    scrape = [line.strip() for line in text.splitlines() if "prometheus.io/scrape" in line]
    assert scrape == ['prometheus.io/scrape: "false"']


def test_the_server_takes_the_arguments_and_answers_the_probes():
    manifests = render({"gpus": 0, "args": ["--backend", "synthetic"]})
    [container] = manifests["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert "limits" not in container["resources"]
    assert "--device=cpu" in container["args"]
    on_loopback = ["--hostname=127.0.0.1", "--port=0", "--prometheus-port=0"]
    with Server(*container["args"][1:], *on_loopback) as server:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert server.http.get(container[probe]["httpGet"]["path"]).status_code == 200
