"""A simulated fleet whose hosts the client reaches as pods."""

import json

from pods import example_template
from rig import PLANETRACE
from simulated_fleet import Fleet


class FleetInPods(Fleet):
    """`kube` is a FakeCluster."""

    def __init__(self, rig, kube, *flags):
        super().__init__(rig, *flags)
        spec, status = example_template()["spec"], {"phase": "Running"}
        for host in self.hosts:
            metadata = {"name": host["name"], "namespace": "default", "labels": {"app": "train"}}
            kube.pods.append({"metadata": metadata, "spec": spec, "status": status})
            kube.route(host["name"], host["address"])
        (kube.folder / "pods.json").write_text(json.dumps(kube.pods))

    def start(self, command, *arguments, **options):
        words = [PLANETRACE, command, "--selector", "app=train", *arguments]
        return self.rig.start(command, words, **options)
