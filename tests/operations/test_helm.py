"""The Helm chart lints, and renders manifests that Kubernetes' schemas and our command accept."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from tests.support.server import Server

CHART = Path(__file__).parents[2] / "deploy/helm/tgi-trtllm"
CRDS = Path(__file__).parents[2] / "build/crds"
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
GATEWAY = {"gateway": {"enabled": True, "name": "edge"}}
SHARED_GATEWAY = {
    "gateway": GATEWAY["gateway"]
    | {
        "namespace": "infra",
        "hostnames": ["*.example.com"],
        "requestTimeout": "",
        "endpointPicker": {"args": ["--v", 4]},
    },
    "image": {"pullSecrets": [{"name": "mirror"}]},
    "autoscaling": {"enabled": True},
    "podMonitor": {"enabled": True},
}

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm")


def helm(*arguments, values):
    command = ["helm", *arguments, CHART, "--values", "-"]
    result = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def render_all(values, release="llm"):
    return list(yaml.safe_load_all(helm("template", release, values=values)))


def render(values):
    return {manifest["kind"]: manifest for manifest in render_all(values)}


def strict(schema):
    """Refuses unknown fields, which a cluster would drop."""
    if "properties" in schema:
        properties = {name: strict(value) for name, value in schema["properties"].items()}
        return schema | {"properties": properties, "additionalProperties": False}
    return schema | {"items": strict(schema["items"])} if "items" in schema else schema


def test_it_lints_and_fits_the_schemas(tmp_path):
    manifests = tmp_path / "manifests.yaml"
    for values in ({}, EVERYTHING, GATEWAY, SHARED_GATEWAY):
        helm("lint", "--strict", values=values)
    custom = ("InferencePool", "HTTPRoute", "PodMonitor")
    built_in = [
        m for v in (GATEWAY, SHARED_GATEWAY) for m in render_all(v) if m["kind"] not in custom
    ]
    text = "".join(helm("template", "llm", values=v) for v in ({}, EVERYTHING))
    manifests.write_text(text + yaml.safe_dump_all(built_in, explicit_start=True))
    command = [Path(sys.executable).with_name("kubernetes-validate"), "--strict", manifests]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.skipif(not CRDS.exists(), reason="needs build/crds, which .ci/run fetches")
@pytest.mark.parametrize("values", [GATEWAY, SHARED_GATEWAY])
def test_the_pool_and_its_route_fit_the_published_schemas(values):
    definitions = [yaml.safe_load(path.read_text())["spec"] for path in CRDS.iterdir()]
    schemas = {
        (f"{crd['group']}/{version['name']}", crd["names"]["kind"]): version["schema"]
        for crd in definitions
        for version in crd["versions"]
    }
    manifests = render(values)
    for kind in ("InferencePool", "HTTPRoute"):
        schema = schemas[manifests[kind]["apiVersion"], kind]["openAPIV3Schema"]
        jsonschema.Draft4Validator(strict(schema)).validate(manifests[kind])


@pytest.mark.parametrize("release", ["llm", "a" * 53])
def test_the_route_pool_picker_and_replicas_refer_to_each_other(release):
    manifests = render_all(SHARED_GATEWAY, release)
    named = {(m["kind"], m["metadata"]["name"]): m for m in manifests}
    assert len(named) == len(manifests)
    assert max(len(name) for _, name in named) <= 63

    def selected(labels):
        """The pod of the only deployment that has these labels."""
        pods = [m["spec"]["template"] for m in manifests if m["kind"] == "Deployment"]
        [pod] = [pod for pod in pods if labels.items() <= pod["metadata"]["labels"].items()]
        return pod["spec"]

    [route] = [m["spec"] for m in manifests if m["kind"] == "HTTPRoute"]
    assert route["parentRefs"] == [{"name": "edge", "namespace": "infra"}]
    [backend] = route["rules"][0]["backendRefs"]
    pool = named[backend["kind"], backend["name"]]["spec"]
    [server] = selected(pool["selector"]["matchLabels"])["containers"]
    assert f"--port={pool['targetPorts'][0]['number']}" in server["args"]
    scaled = named["HorizontalPodAutoscaler", backend["name"]]["spec"]["scaleTargetRef"]
    assert named[scaled["kind"], scaled["name"]]["spec"]["selector"] == pool["selector"]

    service = named["Service", pool["endpointPickerRef"]["name"]]["spec"]
    port = pool["endpointPickerRef"]["port"]["number"]
    assert [entry["port"] for entry in service["ports"]] == [port]
    pod = selected(service["selector"])
    [picker] = pod["containers"]
    assert {f"--grpc-port={port}", f"--pool-name={backend['name']}"} < set(picker["args"])
    assert picker["args"][-2:] == ["--v", "4"]
    [binding] = [m for m in manifests if m["kind"] == "RoleBinding"]
    assert [subject["name"] for subject in binding["subjects"]] == [pod["serviceAccountName"]]
    assert {
        ("ServiceAccount", pod["serviceAccountName"]),
        ("Role", binding["roleRef"]["name"]),
    } < set(named)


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
