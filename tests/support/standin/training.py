"""Runs a training job's uploaded bundle as SageMaker would, with a folder in the place of /opt/ml."""

import json
import math
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

from tunegate.core.system import processes

GROUP = "/aws/sagemaker/TrainingJobs"
# torch's store listens on every interface. One node can do without it, and several get a network with only loopback.
ONE_NODE = {
    **{"PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": "rendezvous", "PET_RDZV_CONF": "store_type=file"},
    **{"PET_LOCAL_ADDR": "127.0.0.1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
}
OWN_NETWORK = """
import fcntl, json, socket, struct, subprocess, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x1))  # SIOCSIFFLAGS: up
nodes = [subprocess.Popen(cmd, env=env, stdout=open(log, "a"), stderr=-2) for cmd, env, log in json.load(sys.stdin)]
sys.exit(max([node.wait() for node in nodes]))
"""


def inherited(*names):
    return {name: os.environ[name] for name in names if name in os.environ}


class Job:
    def __init__(self, cloud, request):
        self.cloud, self.request, self.name = cloud, request, request["TrainingJobName"]
        self.fault = cloud.take_fault("job")
        self.status, self.secondary, self.reason, self.starts = "InProgress", "Starting", None, 0
        resources = request["ResourceConfig"]
        self.began, self.ended = time.time(), None
        self.instance = cloud.choose(resources.get("InstancePreferences") or [resources])["InstanceType"]
        self.seen, self.stopping = threading.Event(), threading.Event()
        self.output = f"{request['OutputDataConfig']['S3OutputPath']}/{self.name}/output/model"
        self.thread = threading.Thread(target=self.run, daemon=True)
        self.thread.start()

    def describe(self):
        self.seen.set()
        return {
            **{key: value for key, value in self.request.items() if key != "Tags"},
            **{"TrainingJobStatus": self.status, "SecondaryStatus": self.secondary},
            **({"TrainingEndTime": self.ended} if self.ended else {}),
            **({"TrainingTimeInSeconds": math.ceil(self.ended - self.began)} if self.ended else {}),
            **({"FailureReason": self.reason} if self.reason else {}),
            **({"ModelArtifacts": {"S3ModelArtifacts": self.output}} if self.status == "Completed" else {}),
        }

    def stop(self):
        self.status = self.secondary = "Stopping"
        self.stopping.set()

    def run(self):
        self.seen.wait(2)
        try:
            ending = self.attempt()
            while ending == "Interrupted":
                ending = self.attempt()
        except Exception as error:
            ending, self.reason = "Failed", f"ClientError: {error!r}"
        self.ended = time.time()
        self.secondary, self.status = ending, "Stopped" if ending == "MaxRuntimeExceeded" else ending

    def attempt(self):
        self.starts += 1
        if self.fault == "no capacity" or self.instance in self.cloud.sold_out:
            self.reason = "CapacityError: Unable to provision requested ML compute capacity. Please retry."
            return "Failed"
        if self.fault == "never starts":
            self.stopping.wait()
            return "Stopped"
        if self.fault == "saves nothing":
            return "Completed"
        count, self.secondary = self.request["ResourceConfig"]["InstanceCount"], "Downloading"
        roots = [self.cloud.folder / self.name / f"{self.starts}-{node}" for node in range(count)]
        nodes = [self.prepare(root, node, count) for node, root in enumerate(roots)]
        self.secondary = "Training"
        if count == 1:
            ((command, env, log),) = nodes
            # A fork would be outside the network of several nodes, so only a single node starts warm.
            env |= ONE_NODE | inherited("WARM_START_SERVER")
            with Path(log).open("a") as output:
                child = subprocess.Popen(command, env=env, stdout=output, stderr=output)
        else:
            child = subprocess.Popen(["unshare", "--net", sys.executable, "-c", OWN_NETWORK], stdin=subprocess.PIPE)
            child.stdin.write(json.dumps(nodes).encode())
            child.stdin.close()
        ending = self.watch(child, roots)
        for root in roots:
            if checkpoints := self.request.get("CheckpointConfig"):
                self.cloud.upload(root / "checkpoints", checkpoints["S3Uri"])
            if ending == "Completed":
                self.cloud.upload(root / "model", f"{self.output}/")
            if ending == "Failed" and (root / "output" / "failure").exists():
                self.reason = self.reason or f"AlgorithmError: {(root / 'output' / 'failure').read_text()[:1000]}"
        return ending

    def watch(self, child, roots):
        logs = [(root / "log").open() for root in roots]
        ending = None
        while ending is None:
            time.sleep(0.1)
            has_checkpoint = all(any(root.glob("checkpoints/*/tunegate-node-*")) for root in roots)
            has_checkpoint |= "-export-" in self.name and any(roots[0].glob("checkpoints/base-*.json"))
            if has_checkpoint and self.starts == 1 and self.fault in ("Interrupted", "MaxRuntimeExceeded"):
                ending = self.fault
            elif child.poll() is not None:
                ending = "Failed" if child.returncode else "Completed"
            elif self.stopping.is_set():
                ending = "Stopped"
            if ending and child.poll() is None:
                processes.stop(child.pid, grace_seconds=2)
            for node, log in enumerate(logs):
                self.cloud.log(GROUP, f"{self.name}/algo-{node + 1}-{self.starts}", log.read().splitlines())
        return ending

    def prepare(self, root, node, count):
        request, config = self.request, root / "input" / "config"
        for folder in ("model", "output/data", "input/config", "checkpoints", "tmp"):
            (root / folder).mkdir(parents=True)
        for channel in request["InputDataConfig"]:
            target = root / "input" / "data" / channel["ChannelName"]
            self.cloud.download(channel["DataSource"]["S3DataSource"]["S3Uri"], target)
        if checkpoints := request.get("CheckpointConfig"):
            self.cloud.download(checkpoints["S3Uri"], root / "checkpoints", may_be_empty=True)
        for path in (root / "input" / "data" / "sm_drivers").rglob("*.*"):
            if path.suffix == ".pyc":
                path.unlink()
            else:
                path.write_text(path.read_text().replace("/opt/ml", str(root)).replace('"algo-1"', '"127.0.0.1"'))
        hosts = [f"algo-{number + 1}" for number in range(count)]
        resources = {"hosts": hosts, "current_host": hosts[node], "network_interface_name": "lo"}
        resources["current_instance_type"] = self.instance
        (config / "resourceconfig.json").write_text(json.dumps(resources))
        (config / "hyperparameters.json").write_text(json.dumps(request.get("HyperParameters", {})))
        (config / "inputdataconfig.json").write_text(
            json.dumps({c["ChannelName"]: {} for c in request["InputDataConfig"]})
        )
        (root / "log").touch()
        if self.fault == "damaged weights":
            os.truncate(root / "input" / "data" / "model" / "model.safetensors", 10_000)

        algorithm = request["AlgorithmSpecification"]
        command = [
            word.replace("/opt/ml", str(root))
            for word in algorithm["ContainerEntrypoint"] + algorithm["ContainerArguments"]
        ]
        env = {
            **inherited("PYTHONPATH", "OUTSIDE_ATTEMPTS"),
            **self.cloud.environment("role"),
            **request.get("Environment", {}),
            **{"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "HOME": str(root), "TMPDIR": str(root / "tmp")},
            # The image has only what the job's requirements name, and here nothing can be installed.
            **{"PIP_NO_INDEX": "1", "ABSENT_MODULES": "prefect great_expectations sagemaker"},
            **{"TRAINING_JOB_NAME": self.name, "OMP_NUM_THREADS": "1"},
        }
        assert shutil.which(command[0], path=env["PATH"])
        return command, env, str(root / "log")
