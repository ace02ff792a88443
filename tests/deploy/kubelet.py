"""Stands in for a node's kubelet and for cluster DNS, so that a control plane's pods really run."""

import base64
import math
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.deploy.containers import MODEL, Container
from tests.deploy.dockerfile import Image

_PODS = "/api/v1/namespaces/default/pods"
_POLL_S = 0.5


class Kubelet:
    def __init__(self, plane, network, folder, model):
        self.containers = {}
        self.exit_codes = {}
        self.past_pre_stop = set()
        self.may_signal = threading.Event()
        """While it is clear, SIGTERM is held back."""
        self.may_signal.set()
        self._plane, self._network, self._folder, self._model = plane, network, folder, model
        self._probes = httpx.Client(verify=False, trust_env=False)
        self._closing = threading.Event()
        self._threads = ThreadPoolExecutor(32)
        self._lives, self._terminating = {}, set()
        plane.add_node("node")
        network.resolve = self.resolve
        self._watcher = self._threads.submit(self._watch)

    def resolve(self, name):
        """A headless Service's endpoints, or one pod by its host name and subdomain."""
        slices = self._plane.items("/apis/discovery.k8s.io/v1/endpointslices")
        return [
            endpoint["addresses"][0]
            for each in slices
            for service in [each["metadata"]["labels"]["kubernetes.io/service-name"]]
            for endpoint in each["endpoints"] or ()
            if name in (service, f"{endpoint.get('hostname')}.{service}.default")
            and endpoint["conditions"]["ready"]
        ]

    def close(self):
        self._closing.set()
        self.may_signal.set()
        self._watcher.result()
        for life in self._lives.values():
            life.result()
        self._threads.shutdown()

    def _watch(self):
        while not self._closing.wait(_POLL_S):
            for pod in self._plane.items(_PODS):
                metadata = pod["metadata"]
                if "nodeName" in pod["spec"] and metadata["uid"] not in self._lives:
                    self._lives[metadata["uid"]] = self._threads.submit(self._live, pod)
                if "deletionTimestamp" in metadata:
                    self._terminating.add(metadata["name"])

    def _live(self, pod):
        name, (spec,) = pod["metadata"]["name"], pod["spec"]["containers"]
        container = self.containers[name] = self._start(pod, spec)
        try:
            ready, probes = False, ["startupProbe", "livenessProbe", "readinessProbe"]
            self._report(name, container, "Running", ready)
            while container.running and name not in self._terminating:
                if self._closing.wait(_POLL_S):
                    return
                if not ready and all(each in spec for each in probes):
                    ready = all(self._passes(container, spec, spec[each]) for each in probes)
                    self._report(name, container, "Running", ready)
            if container.running:
                delay_s = spec["lifecycle"]["preStop"]["sleep"]["seconds"]
                time.sleep(delay_s)
                self.past_pre_stop.add(name)
                self.may_signal.wait()
                container.stop(pod["spec"]["terminationGracePeriodSeconds"] - delay_s)
            code = self.exit_codes[name] = container.process.returncode
            self._report(name, container, "Failed" if code else "Succeeded", False)
            if name in self._terminating:
                self._plane.api.delete(f"{_PODS}/{name}", params={"gracePeriodSeconds": 0})
        finally:
            container.kill()

    def _passes(self, container, spec, probe):
        get, ports = probe["httpGet"], {port["name"]: port for port in spec["ports"]}
        address = f"{container.address}:{ports[get['port']]['containerPort']}"
        try:
            url = f"{get['scheme']}://{address}{get['path']}"
            return self._probes.get(url, timeout=probe["timeoutSeconds"]).is_success
        except httpx.TransportError:
            return False

    def _report(self, name, container, phase, ready):
        status = {
            "phase": phase,
            "podIP": container.address,
            "conditions": [{"type": "Ready", "status": str(ready)}],
        }
        patch = {"content-type": "application/merge-patch+json"}
        self._plane.api.patch(f"{_PODS}/{name}/status", json={"status": status}, headers=patch)

    def _start(self, pod, spec):
        folder = self._folder / pod["metadata"]["name"]
        folder.mkdir()
        host = self._network.add_host()
        env = {each["name"]: _value(each, spec, host[0]) for each in spec["env"]}
        arguments = [re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], a) for a in spec["args"]]
        sources = {each["name"]: self._volume(each, folder) for each in pod["spec"]["volumes"]}
        volumes, files = {}, {MODEL: self._model}
        for mount in spec["volumeMounts"]:
            (files if mount.get("readOnly") else volumes)[mount["mountPath"]] = sources[
                mount["name"]
            ]
        read_only = spec["securityContext"]["readOnlyRootFilesystem"]
        command = [*Image().entrypoint, *arguments]
        return Container(host, folder, command, env, volumes, files, read_only=read_only)

    def _volume(self, volume, pod_folder):
        claim = volume.get("persistentVolumeClaim")
        folder = self._folder / claim["claimName"] if claim else pod_folder / volume["name"]
        folder.mkdir(exist_ok=True)
        for source in volume.get("projected", {}).get("sources", ()):
            path = f"/api/v1/namespaces/default/secrets/{source['secret']['name']}"
            data = self._plane.api.get(path).raise_for_status().json()["data"]
            for item in source["secret"].get("items") or [{"key": k, "path": k} for k in data]:
                (folder / item["path"]).write_bytes(base64.b64decode(data[item["key"]]))
        return folder


def _value(variable, spec, address):
    match variable:
        case {"value": value}:
            return value
        case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
            return address
        case {"valueFrom": {"resourceFieldRef": {"resource": "requests.cpu"}}}:
            cores = spec["resources"]["requests"]["cpu"]
            return str(math.ceil(int(cores[:-1]) / 1000)) if cores.endswith("m") else cores
    raise NotImplementedError(variable)
