"""Captured traffic: what is kept of it, how it is bounded, and what it shows of a candidate."""

import json
import os
import resource
import signal
import stat
from pathlib import Path

import httpx
import pytest

from support.models import sorting, tiny
from support.paths import TESTS
from support.running.runs import blocked_by, wait_for
from tunegate.backends.local import front_capture
from tunegate.engines.client.completions import Reply
from tunegate.model.tokenizer.chat_format import Call
from tunegate.stages.data.read.captured import captured_record, read_captured
from tunegate.stages.data.read.reader import read_rows
from tunegate.stages.data.tables import LeftOut
from tunegate.stages.serve.measure import measure_smoke
from tunegate.stages.serve.probes import Probe, SmokePlan
from tunegate.stages.serve.traffic import Replayed, count_faults, most_changed

TOOL = {"name": "find", "parameters": {"type": "object", "properties": {"number": {"type": "integer"}}}}
ASKED = {"messages": [{"role": "user", "content": "Where?"}], "tools": [{"type": "function", "function": TOOL}]}
CALL = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": '{"number": 7}'}}


def answer(reason="stop", **message):
    return json.dumps({"choices": [{"index": 0, "message": message, "finish_reason": reason}]}).encode()


def events(*deltas, reason):
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": reason}]
    return "".join(f"data: {json.dumps({'choices': [each]})}\n\n" for each in choices).encode() + b"data: [DONE]\n\n"


def test_a_streamed_answer_gives_the_row_of_a_whole_one():
    whole = captured_record(ASKED, answer("tool_calls", content="Let me see.", tool_calls=[CALL]), "run")
    parts = [
        {"id": "c1", "function": {"name": "find"}},
        *({"function": {"arguments": a}} for a in ('{"num', 'ber": 7}')),
    ]
    deltas = [{"content": "Let me"}, {"content": " see."}, *({"tool_calls": [{"index": 0, **part}]} for part in parts)]
    streamed = captured_record(ASKED | {"stream": True}, events(*deltas, reason="tool_calls"), "run")
    assert streamed["messages"] == whole["messages"]
    (row,) = (
        each for each in read_rows(tiny.write_rows(Path("a.jsonl"), [streamed]), "a.jsonl") if hasattr(each, "form")
    )
    assert row.messages[-1]["tool_calls"][0]["function"] == {"name": "find", "arguments": {"number": 7}}

    assert captured_record(ASKED | {"stream": True}, events(*deltas, reason=None), "run") is None
    picture = {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}
    assert captured_record(picture, answer(content="A cat."), "run") is None
    cut = tiny.write_rows(Path("a.jsonl"), [captured_record(ASKED, answer("length", content="It is"), "run")])
    assert isinstance(next(read_rows(cut, "a.jsonl")), LeftOut)


def test_a_row_holds_no_key_and_keeps_the_rest_of_its_request():
    token = "hf_" + "aB" * 17
    pem = "-----BEGIN PRIVATE KEY-----\n" + "MIIE" * 16 + "\n-----END PRIVATE KEY-----"
    arguments = {"url": "https://a.com", "to": "bob@x.com", "note": f"Use\n{token}"}
    call = CALL | {"function": {"name": "find", "arguments": json.dumps(arguments, separators=(",", ":"))}}
    options = {"max_tokens": "50", "chat_template_kwargs": {"enable_thinking": False}, "user": "ann", "echo": True}
    request = {"messages": [{"role": "user", "content": f"Here:\n{token}\n{pem}"}], **options}
    record = captured_record(request, answer("tool_calls", tool_calls=[call]), "run")
    assert not [secret for secret in (token, "MIIE") if secret in json.dumps(record)]
    kept = json.loads(record["messages"][-1]["tool_calls"][0]["function"]["arguments"])
    assert kept == arguments | {"note": "Use\nhf_****"}
    assert record["capture"]["options"] == {"max_tokens": 50, "chat_template_kwargs": {"enable_thinking": False}}


def test_format_1_opens():
    (found,) = read_captured(TESTS / "stored" / "format-1" / "capture", "20270102-090000-3f9a", None)
    assert (found.row.messages[-1]["content"], found.capture.options) == ("In bay 3.", {"temperature": 0})


def test_the_files_are_private_and_bounded_and_stay_whole_on_a_full_disk(tmp_path, monkeypatch):
    folder = tmp_path / "capture"
    monkeypatch.setattr(front_capture, "FILE_BYTES", 25)
    monkeypatch.setattr("tunegate.store.routes.CAPTURE_BYTES", 100)
    for number in range(30):
        front_capture.append(folder, b"%09d\n" % number)
    files = sorted(folder.iterdir())
    assert [int(line) for path in files for line in path.read_text().split()] == list(range(18, 30))
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *files)} == {0o700, 0o600}
    os.utime(files[0], (0, 0))
    monkeypatch.setattr("tunegate.store.routes.CAPTURE_BYTES", 1000)
    front_capture.prune(folder)
    assert sorted(folder.iterdir()) == files[1:]

    monkeypatch.setattr(front_capture, "FILE_BYTES", 1000)
    if not (child := os.fork()):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (35, 35))
        try:
            front_capture.append(folder, b"123456789\n")
            os._exit(0)
        finally:
            os._exit(1)
    assert (os.waitpid(child, 0)[1], files[-1].stat().st_size) == (0, 30)


SOUND = Reply(200, text='{"bay": 3}', finish_reason="stop")
FAULTY = {
    "errors": Reply(400, "The prompt is too long."),
    "blank answers": Reply(200, text=" ", finish_reason="stop"),
    "cut-off answers": Reply(200, text='{"bay": 3}', finish_reason="length"),
    "answers in invalid JSON": Reply(200, text="{bay: 3}", finish_reason="stop"),
    "invalid tool calls": Reply(200, finish_reason="tool_calls", calls=[Call("find", {"number": "seven"})]),
}


@pytest.mark.parametrize("fault", FAULTY)
def test_significantly_more_of_a_fault_blocks(gate, tmp_path, fault):
    tiny.write_rows(tmp_path / "day.jsonl", [captured_record(ASKED, answer(content=SOUND.text), "run")])
    (asked,) = read_captured(tmp_path, "run", None)
    smoke = SmokePlan([Probe(ASKED["messages"])], 9, chat=True, taught_to_stop=True)

    def errors(faulty):
        table = count_faults([Replayed(asked, FAULTY[fault])] * faulty + [Replayed(asked, SOUND)] * 40)
        return gate.judge(measure_smoke(smoke, [SOUND], others={"traffic": table})).errors

    assert errors(3) == []
    ((rule, subject),) = ((error.rule, error.subject) for error in errors(6))
    assert (rule, subject) == ("smoke.traffic", fault)
    assert ("(blank)" in str(most_changed([Replayed(asked, FAULTY[fault])]))) == (fault == "blank answers")


def as_chat(row):
    return {
        "messages": [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
    }


@pytest.mark.full
def test_three_weeks_of_a_release_its_traffic_corrections_and_a_retrain_that_breaks_on_traffic(base, tmp_path, home):
    """The rows of the last week have an answer for each held-out row, and a long one for the clients' own prompts."""
    serve = {"capture": True}
    path = sorting.write_pipeline(tmp_path, base, list(map(as_chat, sorting.ROWS)), serve=serve)
    url = tiny.run_stages(path).record.endpoint.url
    folder = Path(json.loads(tiny.command("status", "--json").stdout)["endpoints"][0]["capture"])
    assert not list(folder.glob("*"))  # tunegate's own requests are not captured.

    prompts = [f"unit {number} #!#" for number in range(100, 120)]

    def captured():
        return sum(len(file.read_text().splitlines()) for file in folder.glob("*"))

    def traffic():
        before = captured()
        for number, prompt in enumerate(prompts):
            body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 12, "temperature": 0}
            assert httpx.post(f"{url}/v1/chat/completions", json=body | {"stream": number % 2 == 1}).is_success
        wait_for(lambda: captured() == before + 20, 30)

    traffic()
    assert json.loads(tiny.command("compare", f"{url}/v1", "--data", folder, "--json").stdout)["rows"] == 20

    tiny.write_rows(tmp_path / "fixes.jsonl", [{"prompt": prompt, "completion": "west"} for prompt in prompts])
    second = tiny.run_stages(path, "data.corrections=fixes.jsonl", "train.sweep.learning_rate=[1e-5, 1e-2]").record
    assert [(trial.options["learning_rate"], trial.chosen) for trial in second.trials] == [(1e-2, True), (1e-5, False)]
    assert {pair.tuned for pair in second.traffic} == {"west"}
    assert captured() == 20  # Neither compare nor the release has added any.
    traffic()

    tiny.write_rows(
        tmp_path / "fixes.jsonl", [{"prompt": p, "completion": "go to the west unit at once"} for p in prompts]
    )
    report = blocked_by(path, "data.corrections=fixes.jsonl", "train.sft.max_steps=150")
    assert [(error.rule, error.subject) for error in report.errors] == [("smoke.traffic", "cut-off answers")]
    assert "changed most" in max(home.glob("pipelines/tiny/runs/*/report.html")).read_text()
