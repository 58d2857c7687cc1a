"""Deploy needs a receipt, and a bad release never takes the place of a good one."""

import json
import os
import socket
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from support.models import tiny
from support.models.tiny import PLAN, judge_folder
from support.paths import TESTS
from support.running.local_releases import serving, validated_run
from support.running.runs import wait_for
from tunegate.backends import release as procedure
from tunegate.backends.host import NewRelease
from tunegate.backends.local import servers as local
from tunegate.backends.local.host import LocalHost
from tunegate.config.pipeline import GateSettings, Serve, Smoke, Waiver
from tunegate.core.errors import GateBlocked, StageFailed
from tunegate.core.records import read_record
from tunegate.core.shipped import CONFIGS
from tunegate.core.system import loopback, processes
from tunegate.engines.client import completions
from tunegate.model.storage.digest import folder_digest
from tunegate.pipeline.backend_choice import load_pipeline
from tunegate.pipeline.context import RunContext, RunOptions
from tunegate.pipeline.plan.placement import Placement
from tunegate.pipeline.plan.planning import make_plan
from tunegate.pipeline.steps.evaluate import Approved
from tunegate.pipeline.steps.serve import serve
from tunegate.pipeline.suites import load_gate
from tunegate.stages.serve.probes import plan_smoke, request_body
from tunegate.store.cloud_releases import CloudReleases, Lease, UsedRegions
from tunegate.store.evidence import Evidence
from tunegate.store.local_releases import LocalRelease, Releases
from tunegate.store.receipts import Receipt, issue_receipt, require_receipt
from tunegate.store.routes import Route
from tunegate.store.runs import RunRecord, pipeline_lock


def deploy(run, plan, gate, smoke_test):
    receipt = require_receipt(run.receipt, str(run.artifact), plan, gate, folder_digest(run.artifact))
    return procedure.deploy(
        LocalHost("tiny"), NewRelease(run.record.run_id, str(run.artifact), receipt, {}), smoke_test
    )


def check_port(port):
    LocalHost("tiny", Serve(port=port)).check()


def flip_a_bit(run):
    content = bytearray((run.artifact / "model.safetensors").read_bytes())
    content[-1] ^= 1
    (run.artifact / "model.safetensors").write_bytes(content)


def edited_suite(run):
    Path("suite.yaml").write_text((CONFIGS / "suites" / "hygiene.yaml").read_text().replace("warning", "critical"))
    return {"gate": load_gate(GateSettings(suites=["suite.yaml"]))}


MISMATCHES = {
    "none": ("receipt.missing", lambda run: run.receipt.unlink()),
    "one bit": ("receipt.artifact", flip_a_bit),
    "a new file": ("receipt.artifact", lambda run: (run.artifact / "more.safetensors").touch()),
    "more shards": ("receipt.plan", lambda run: {"plan": PLAN.model_copy(update={"shards": 2})}),
    "another engine": ("receipt.plan", lambda run: {"plan": PLAN.model_copy(update={"engine": "tgi:3.3.4"})}),
    "an edited suite": ("receipt.suites", edited_suite),
    "a new waiver": (
        "receipt.waivers",
        lambda run: {"gate": load_gate(GateSettings(waivers=[Waiver(rule="smoke.stops", reason="why not")]))},
    ),
}


@pytest.mark.parametrize(("rule", "change"), MISMATCHES.values(), ids=MISMATCHES)
def test_deploy_refuses_without_a_matching_receipt(exported, gate, rule, change):
    run = validated_run(exported, gate)
    assert require_receipt(run.receipt, str(run.artifact), PLAN, gate, folder_digest(run.artifact)).plan == PLAN
    path = tiny.write_pipeline(Path.cwd(), exported)
    context = RunContext.new(load_pipeline(path, ["data=null", "train={}"]), path, RunOptions())
    changed = {"plan": PLAN, "gate": gate} | (change(run) or {})
    plan = replace(make_plan(context.pipeline, path), placement=Placement([changed["plan"]], 1), gate=changed["gate"])
    with pytest.raises(GateBlocked) as refusal:
        serve(context, plan, Approved(str(run.artifact), run.receipt, None, None, [], {}, Evidence()))
    assert tiny.rules(refusal.value.report) == {rule}
    assert Releases.load("tiny").history == []


def test_no_receipt_is_issued_for_a_blocked_or_partial_report(base, exported, gate):
    with pytest.raises(GateBlocked, match=r"shards\.rope"):
        validated_run(base, gate)
    with pytest.raises(GateBlocked, match="quality"):
        issue_receipt("digest", PLAN, judge_folder(exported, PLAN, gate), gate)


def test_a_waiver_is_recorded_in_the_receipt(exported):
    waiver = Waiver(rule="shards.kv-heads", reason="our fork copies them")
    run = validated_run(exported, load_gate(GateSettings(waivers=[waiver])), PLAN.model_copy(update={"shards": 4}))
    receipt = read_record(run.receipt, Receipt)
    assert receipt.waivers == [waiver]
    assert [(finding.rule, finding.severity) for finding in receipt.findings] == [("shards.kv-heads", "warning")]


def failing_at(failing_gate):
    def smoke_test(gate, url):
        assert loopback.is_answering(url.partition("#")[0] + "/health")
        if gate == failing_gate:
            raise GateBlocked.of("smoke.stops", "hi", "It ran on.", "Train more.")

    return smoke_test


@pytest.mark.parametrize(
    "failing_gate",
    ["smoke", pytest.param("smoke-promoted", marks=pytest.mark.full), pytest.param(None, marks=pytest.mark.full)],
)
def test_the_address_passes_only_to_a_release_that_answered_well(exported, gate, failing_gate):
    first, second = validated_run(exported, gate), validated_run(exported, gate)
    live = deploy(first, PLAN, gate, failing_at(None))
    check_port(live.port)
    if failing_gate:
        with pytest.raises(GateBlocked):
            deploy(second, PLAN, gate, failing_at(failing_gate))
    else:
        deploy(second, PLAN, gate, failing_at(None))

    assert serving(f"http://127.0.0.1:{live.port}") == str((first if failing_gate else second).artifact)
    states = [("live", True), ("rejected", False)] if failing_gate else [("replaced", False), ("live", True)]
    assert [(release.state, local.is_running(release)) for release in Releases.load("tiny").history] == states
    if not failing_gate:
        procedure.roll_back(LocalHost("tiny"))
        assert serving(f"http://127.0.0.1:{live.port}") == str(first.artifact)
    with pytest.raises(StageFailed, match="earlier one"):
        procedure.roll_back(LocalHost("tiny"))


def test_a_port_that_something_else_holds_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(StageFailed, match="in use"):
        check_port(other.getsockname()[1])


def test_a_reused_process_id_is_left_alone(tmp_path):
    release = LocalRelease(run_id="old", artifact=tmp_path, artifact_digest="", plan=PLAN, port=1, pid=os.getpid())
    assert not local.is_running(release)
    LocalHost("tiny").undo(release)
    assert release.pid is None


def test_an_endpoint_that_is_not_there_is_a_reply_not_a_crash(exported):
    smoke = plan_smoke(Smoke(), tiny.checkpoint(exported), tiny.tokenizer(), [], None)
    reply = completions.ask(f"http://127.0.0.1:{loopback.available_port()}", request_body(smoke, smoke.probes[0]))
    assert (reply.status, reply.detail.partition(":")[0]) == (0, "ConnectionRefusedError")


def test_two_runs_of_a_pipeline_do_not_overlap():
    with pipeline_lock("tiny"), pipeline_lock("other"), pytest.raises(StageFailed, match="in progress"):
        pipeline_lock("tiny").__enter__()


STORED = {"run.json": RunRecord, "receipt.json": Receipt, "releases.json": Releases}
STORED |= {
    "aws.json": UsedRegions,
    "evidence.json": Evidence,
    "run-with-results.json": RunRecord,
    "run-with-sweep.json": RunRecord,
    "lease.json": Lease,
    "route.json": Route,
    "sagemaker-releases.json": CloudReleases,
    "sagemaker-releases-capturing.json": CloudReleases,
}


@pytest.mark.parametrize(("name", "record_type"), STORED.items())
def test_format_1_opens_whole_and_a_later_one_is_refused(tmp_path, name, record_type):
    path = TESTS / "stored" / "format-1" / name
    stored = json.loads(path.read_text())
    assert read_record(path, record_type).model_dump(mode="json", exclude_unset=True) == stored
    (tmp_path / name).write_text(json.dumps(stored | {"format": 2}))
    with pytest.raises(StageFailed, match="Upgrade tunegate"):
        read_record(tmp_path / name, record_type)
    (tmp_path / name).write_text("{")
    with pytest.raises(StageFailed, match="damaged"):
        read_record(tmp_path / name, record_type)


def test_stopping_a_worker_spares_the_endpoint_of_a_run_that_is_still_exiting(home):
    script = (
        "import sys, time, pathlib; from tunegate.core.system import processes\n"
        "logs = [pathlib.Path(name, 'log').absolute() for name in ('serve', 'train')]\n"
        "print(*(processes.start(['sleep', '60'], log, {}).pid for log in logs)); time.sleep(60)"
    )
    log = home / "worker" / "log"
    worker = processes.start([sys.executable, "-c", script], log, {})
    endpoint, job = map(
        psutil.Process, map(int, wait_for(lambda: log.read_text().endswith("\n") and log.read_text().split()))
    )
    processes.stop(worker.pid, spares_endpoints=True)
    assert (processes._is_alive(endpoint), processes._is_alive(job)) == (True, False)
