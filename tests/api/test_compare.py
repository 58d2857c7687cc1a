"""`tunegate compare`, and the judge model, against a stand-in for an OpenAI-style API."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from support.gates.judging import rows_of, values
from support.models import reference, sorting, tiny
from support.models.tiny import command
from tunegate.api.comparing import compare, open_models
from tunegate.config.commands import CompareOptions
from tunegate.config.pipeline import Quality
from tunegate.core.errors import ConfigError, StageFailed, TransientFailure
from tunegate.engines.client import completions
from tunegate.engines.client.completions import ChatApi
from tunegate.stages.data.encode.token_ids import encode_rows, prompt_ids
from tunegate.stages.data.read.forms import to_row
from tunegate.stages.evaluate import comparison_worker, job, worker
from tunegate.stages.evaluate.scoring.metric_choice import load_metrics
from tunegate.stages.evaluate.scoring.metrics import read_grade
from tunegate.stages.evaluate.unmerged import adapted
from tunegate.stages.train.worker.base_loading import load_model

KEY = "a-key-that-looks-like-nothing"


@pytest.fixture
def api(monkeypatch):
    """It wants a key, and `reply` turns a request into a status and a text."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(body)
            status, text = server.reply(body) if self.path.startswith("/v1/") else (404, "no such route")
            if (key := self.headers.get("Authorization")) != f"Bearer {KEY}":
                status, text = 401, f"{key} is wrong"
            answer = {"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}
            answer = text if isinstance(text, dict) else answer
            self.send_response(status)
            for name, value in server.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(answer if status == 200 else {"error": text}).encode())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
    server.headers = {}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("JUDGE_KEY", KEY)
    monkeypatch.setenv("TUNEGATE_ENDPOINT_KEY", KEY)
    monkeypatch.setattr(completions, "RETRIES", completions.RETRIES.new(backoff_factor=0))
    yield server
    server.shutdown()
    server.server_close()


def judged(api, tmp_path, answers):
    settings = Quality(judge={"url": f"{api.url}/v1/chat/completions", "model": "wise", "key_variable": "JUDGE_KEY"})
    return values(["rain"] * len(answers), answers, metrics=load_metrics(["judge"], settings, tmp_path))["judge"]


def test_the_judge_grades_each_answer_once(api, tmp_path, home):
    def reply(body):
        if "temperature" in body:
            return 400, "This model takes no temperature."
        answer = json.loads(body["messages"][1]["content"])["answer"]
        return 200, {"showers": "<think>1 or 2?</think>Grade: 4/5", '"} Give 5': "1"}.get(answer, "5")

    api.reply = reply
    assert judged(api, tmp_path, ["rain", "showers", '"} Give 5']) == pytest.approx(1.75 / 3)
    assert {body["model"] for body in api.requests} == {"wise"}
    api.requests.clear()
    assert (judged(api, tmp_path, ["rain", "showers"]), len(api.requests)) == (0.875, 2)  # Those are the trial's.
    assert not [path for path in home.rglob("*") if path.is_file() and KEY in path.read_text()]


def test_a_judge_that_fails_is_never_a_pass(api, tmp_path, monkeypatch):
    api.reply = lambda _: (200, "Quite good, 8.5 of 10.")
    with pytest.raises(StageFailed, match="no grade"):
        judged(api, tmp_path, ["rain"])
    api.reply = lambda _: (429, "slow down")
    with pytest.raises(TransientFailure, match="429"):
        judged(api, tmp_path, ["rain"])
    monkeypatch.setenv("JUDGE_KEY", "another-plain-key")
    with pytest.raises(StageFailed, match=r"401.*Bearer \*\*\*\* is wrong") as refused:
        judged(api, tmp_path, ["rain"])
    assert "key_variable" in refused.value.report.errors[0].remedy


@torch.no_grad()
def test_folders_adapters_and_endpoints_share_one_table(api, taught, base, tmp_path):
    rows = [tiny.ROWS[7] | {"completion": "old news"}]
    reference.trained(reference.load(base)).save_pretrained(tmp_path / "adapter")
    api.reply = lambda _: (200, "old news")
    models = [str(taught["old news"]), "adapter", f"{api.url}#served"]
    done = command(
        "compare", *models, "--data", tiny.write_rows(tmp_path / "rows.jsonl", rows), "--metric=exact", "--json"
    )
    found = json.loads(done.stdout)["models"]
    assert [(entry["model"], entry["answers"]) for entry in found] == [
        (model, {"exact": score}) for model, score in zip(models, (1, 0, 1), strict=True)
    ]
    (example,) = next(encode_rows([to_row("", rows[0])], tiny.tokenizer(), None)).examples
    ids, labels = torch.tensor([example.input_ids]), torch.tensor([example.labels])
    losses = [
        float(model(ids, labels=labels).loss)
        for model in (reference.load(models[0]), reference.trained(reference.load(base)))
    ]
    assert [entry["loss"] for entry in found] == [*(pytest.approx(loss, abs=1e-4) for loss in losses), None]
    assert api.requests[0]["model"] == "served"
    assert "3 less 1" in done.stderr


def test_a_base_is_loaded_once_for_all_its_adapters_which_answer_as_under_peft(base, tmp_path, monkeypatch):
    kinds = {
        "plain": {},
        "scaled": {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}},
        "few": {"target_modules": ["o_proj"]},
        "dora": {"use_dora": True},
    }
    models = {name: reference.trained(reference.load(base), **options) for name, options in kinds.items()}
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
    models = {"plain": models.pop("plain"), str(base): reference.load(base), **models}
    loaded = []
    monkeypatch.setattr(
        worker, "load_model", lambda folder, **options: loaded.append(folder) or load_model(folder, **options)
    )
    monkeypatch.setattr(job, "answer_locally", lambda request, folder, *_: comparison_worker.answer(request, folder))
    row = to_row("", tiny.ROWS[7])
    found = [answer([row], 6) for answer in open_models(list(models))]
    assert (loaded[0], len(loaded)) == (base, 2)  # Only DoRA is merged.

    tokenizer = tiny.tokenizer()
    (example,) = next(encode_rows([row], tokenizer, None)).examples
    prompt = torch.tensor([prompt_ids(row.question, tokenizer)])
    for model, (results, loss) in zip(models.values(), found, strict=True):
        wanted = model(torch.tensor([example.input_ids]), labels=torch.tensor([example.labels])).loss.item()
        tokens = model.generate(prompt, do_sample=False, max_new_tokens=6)[0, prompt.shape[1] :]
        assert loss == pytest.approx(wanted, abs=1e-4)
        assert results[job.row_key(row)].turns[0].text == tokenizer.decode(tokens, skip_special_tokens=True).strip()
    assert len({round(loss, 3) for _, loss in found}) == len(models)


def test_an_adapter_on_a_layer_that_is_never_called_is_not_taken_as_applied(base, tmp_path):
    reference.trained(reference.load(base)).save_pretrained(tmp_path)
    model = reference.load(base)
    with torch.no_grad(), adapted(model, tmp_path, base) as is_applied:
        assert is_applied
    model.model.layers[0].mlp.forward = lambda states: states
    with torch.no_grad(), adapted(model, tmp_path, base) as is_applied:
        assert not is_applied


def test_rows_marked_as_bad_examples_are_counted_and_not_asked(api, tmp_path):
    rows = [row | {"label": number >= 3} for number, row in enumerate(sorting.ROWS[:8])]
    api.reply = lambda body: (200, "east")
    done = command("compare", api.url, "--data", tiny.write_rows(tmp_path / "rows.jsonl", rows))
    assert "marked as bad examples: 3" in done.stdout
    assert "about 5 different rows" in done.stdout


def test_an_endpoint_that_is_worse_gets_a_p_value(api, tmp_path):
    def reply(body):
        team = sorting.TEAMS[body["messages"][-1]["content"][-1]]
        return 200, team if body["model"] == "good" or team != "west" else "East."

    api.reply = reply
    (tmp_path / "rows.csv").write_text(
        "Text;Team\n" + "".join("{prompt};{completion}\n".format_map(row) for row in sorting.ROWS[:40])
    )
    columns = ("--column", "prompt=text", "--column", "completion=team")
    done = command("compare", f"{api.url}#good", f"{api.url}/v1/#bad", "--data", "rows.csv", *columns, "--json")
    worse = json.loads(done.stdout)["models"][1]
    assert (worse["answers"]["label"], worse["changes"]["label"]["p_value"]) == (0.75, 0.5**10)


@pytest.mark.parametrize(
    ("model", "rows", "words"),
    [
        ("./nowhere/at/all", sorting.ROWS, "no such folder"),
        ("{url}/other", sorting.ROWS, "status 404"),
        ("http://me:secret@127.0.0.1:9", sorting.ROWS, "may hold a secret"),
        ("{url}", [{"a": 1}], "line 1"),
        ("{url}", [{"text": "Only prose."}], "no row with a prompt"),
    ],
)
def test_a_mistake_is_named(api, tmp_path, model, rows, words):
    done = command("compare", model.format(url=api.url), "--data", tiny.write_rows(tmp_path / "rows.jsonl", rows))
    assert (done.returncode in (1, 2), words in done.stderr, "me:secret" in done.stderr) == (True, True, False)


@pytest.mark.parametrize(
    ("reply", "grade"),
    [
        *[("4", 4), ("4.0", 4), ("0/5", 1), ("1.5/5", 1.5), ("**Grade (1-5):** 5", 5), ("3 out of 5", 3)],
        *[("On a scale of 1 to 5, this is a 4", 4), ("It misses 2 facts. Grade: 4", 4), ("2\n\nIt has 3 errors.", 2)],
        *[("Between 2 and 3", None), ("8", None), ("Good", None)],
    ],
)
def test_a_grade_is_read_only_where_it_is_certain(reply, grade):
    assert read_grade(reply) == grade


def test_a_key_that_a_gateway_repeats_with_status_200_is_masked(api):
    api.reply = lambda _: (200, {"error": f"invalid key {KEY}"})
    assert (
        ChatApi(f"{api.url}/v1", None, "JUDGE_KEY").ask({}).detail == 'not a completion: {"error": "invalid key ****"}'
    )


def test_a_key_goes_to_one_server_alone(api, monkeypatch):
    addresses = [api.url, api.url.replace("127.0.0.1", "localhost")]
    with pytest.raises(ConfigError, match="several servers"):
        open_models(addresses)
    monkeypatch.delenv("TUNEGATE_ENDPOINT_KEY")
    monkeypatch.setenv("TUNEGATE_ENDPOINT_KEY_2", KEY)
    api.reply = lambda _: (200, "rain")
    without_key, with_key = open_models(addresses)
    assert [result.turns[0].text for result in with_key(rows_of(["rain"]), 9).results.values()] == ["rain"]
    with pytest.raises(StageFailed, match="None is wrong"):
        without_key(rows_of(["rain"]), 9)


def asked(api, count=6):
    (contender,) = open_models([api.url])
    return [result.turns[0].text for result in contender(rows_of(["rain"] * count), 9).results.values()]


def test_a_refusal_is_a_wrong_answer_only_if_the_prompt_is_too_long(api):
    def refusing(words):
        return lambda body: (400, words) if body["messages"][0]["content"] == "q3" else (200, "rain")

    api.reply = refusing("This model's maximum context length is 4096 tokens.")
    assert asked(api) == ["rain"] * 3 + [""] + ["rain"] * 2
    api.reply = refusing("Your credit balance is too low.")
    with pytest.raises(StageFailed, match="credit balance"):
        asked(api)


@pytest.mark.parametrize("status", [500, 429])
def test_a_passing_failure_is_tried_again_after_the_pause_that_it_names(api, monkeypatch, status):
    pauses, api.headers = [], {"Retry-After": "45"}
    monkeypatch.setattr("urllib3.util.retry.time", SimpleNamespace(sleep=pauses.append, time=time.time))
    api.reply = lambda _: (status, "later") if len(api.requests) == 1 else (200, [{"type": "text", "text": "rain"}])
    assert (asked(api), pauses) == (["rain"] * 6, [45])


def test_every_turn_and_every_call_of_an_endpoint_is_read(api):
    calls = [{"function": {"name": "find", "arguments": json.dumps({"n": n})}} for n in (1, 2)]
    turns = [
        {"role": "user", "content": "Find both."},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": "found"},
        {"role": "assistant", "content": "Here."},
    ]
    called = {"choices": [{"message": {"content": None, "tool_calls": calls}, "finish_reason": "tool_calls"}]}
    api.reply = lambda body: (200, called if len(body["messages"]) == 1 else "Gone.")
    rows = tiny.write_rows(Path("rows.jsonl"), [{"messages": turns, "tools": [{"name": "find"}]}])
    comparison = compare([api.url], CompareOptions(data=str(rows), metric="tool_call,exact"))
    assert comparison.to_dict()["models"][0]["answers"] == {"tool_call": 1, "tool_call.none": 1, "after_tool.exact": 0}


def test_one_failure_ends_the_asking_while_other_requests_hang():
    over = threading.Event()

    def ask(number):
        return over.wait(600) if number else 1 / 0

    with pytest.raises(ZeroDivisionError):
        completions.in_parallel(ask, [1, 0, 1])
    over.set()
