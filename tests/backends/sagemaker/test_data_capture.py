"""SageMaker's capture of an endpoint's traffic, and the name by which clients ask an endpoint."""

import json
import shlex

import pytest

from support.models import tiny
from support.running.aws_releases import PROMPT, states
from support.standin import policy
from tunegate import TunegateError
from tunegate.stages.data.read.captured import captured_record, from_sagemaker
from tunegate.stages.data.read.data_files import Source, find_files
from tunegate.stages.data.read.reader import read_rows
from tunegate.stages.data.read.records import Skipped
from tunegate.stages.data.rows import Row
from tunegate.store.routes import CAPTURE_DAYS

CAPTURE = "serve.capture=true"
QUICK = "serve.candidate=false"
KEY = "hf_" + "aB3" * 12
ASKED = {"messages": [{"role": "user", "content": f"Is {KEY} valid?"}], "temperature": 0.5}


def send(aws, body):
    request = {"EndpointName": "bot", "ContentType": "application/json", "Body": json.dumps(body)}
    return aws.client("sagemaker-runtime").invoke_endpoint(**request)["Body"].read()


def chat(prompt, **options):
    return {"model": "bot", "messages": [{"role": "user", "content": prompt}], "max_completion_tokens": 20, **options}


def place():
    (endpoint,) = json.loads(tiny.command("status", "--json").stdout)["endpoints"]
    return endpoint["capture"]


def test_traffic_is_captured_read_as_rows_and_asked_of_the_next_candidate(aws, ship_on_aws, monkeypatch):
    first = ship_on_aws("old", CAPTURE).record
    assert place() == f"s3://{policy.BUCKET}/tunegate-capture/bot/"
    prompts = [row["prompt"] for row in tiny.ROWS[:8]]
    for number, prompt in enumerate(prompts):
        send(aws, chat(prompt, stream=number % 2 == 1))
    assert {name.partition("/AllTraffic/")[0] for name in aws.keys(place())} == {f"{first.run_id}/bot"}
    assert len(aws.keys(place())) > len(prompts)  # SageMaker has also kept the smoke test.

    with find_files(Source(place())) as listing:
        found = [row for file in listing.files for row in read_rows(file.fetch(), file.label)]
    rows = [row for row in found if not isinstance(row, Skipped)]
    assert [[turn["content"] for turn in row.messages] for row in rows] == [[prompt, "old news"] for prompt in prompts]
    assert json.loads(tiny.command("compare", "sagemaker://bot", "--data", place(), "--json").stdout)["rows"] == 8

    monkeypatch.setattr("tunegate.store.routes.CAPTURE_BYTES", 0)
    second = ship_on_aws("new", CAPTURE).record
    assert {tuple(pair.model_dump(include={"prompt", "base", "tuned"}).values()) for pair in second.traffic} == {
        (prompt, "old news", "new news") for prompt in prompts
    }
    assert not aws.keys(place())
    configs = {each["EndpointConfigName"]: each for each in aws.requests("sagemaker:CreateEndpointConfig")}
    started = [configs[each["EndpointConfigName"]] for each in aws.requests("sagemaker:CreateEndpoint")]
    assert ["DataCaptureConfig" in config for config in started] == [False, True, False]
    assert list(aws.things["endpoint-config"]) == [f"bot-{first.run_id}", f"bot-{second.run_id}"]


@pytest.mark.full
def test_a_plan_takes_the_traffic_as_its_training_rows(aws, ship_on_aws, base):
    ship_on_aws("old", QUICK, CAPTURE)
    for row in tiny.ROWS[:12]:
        send(aws, chat(row["prompt"]))
    said = tiny.command("plan", f"--set=model={base}", f"--set=data.train={place()}", f"--set={CAPTURE}").stdout
    assert "12 rows of chat messages" in said
    assert "SageMaker captures no streamed answer" in said


def test_a_candidate_that_breaks_only_on_the_traffic_is_blocked(aws, ship_on_aws):
    """The old version of TGI demands a model's name, and has its own word for an answer's end."""
    settings = (CAPTURE, "serve.engine=tgi:2.0.2")
    ship_on_aws("old", QUICK, *settings)
    for row in tiny.ROWS[:8]:
        send(aws, chat(row["prompt"], max_completion_tokens=100))
    with pytest.raises(TunegateError) as failure:
        ship_on_aws("new", *settings, "serve.env={MAX_TOTAL_TOKENS: 100, MAX_INPUT_TOKENS: 99}")
    (error,) = failure.value.report.errors
    assert (error.rule, error.subject) == ("smoke.traffic", "errors")
    assert "max_new_tokens" in error.message
    assert (states(), len(aws.things["endpoint-config"])) == (["live", "rejected"], 1)


def test_turning_the_capture_on_or_off_is_a_release(aws, ship_on_aws):
    ship_on_aws("old", QUICK)
    ship_on_aws("old", QUICK, CAPTURE)
    assert place()
    assert ship_on_aws("old", QUICK, CAPTURE).record.up_to_date_with
    ship_on_aws("old", QUICK)
    assert place() is None
    with pytest.raises(TunegateError, match=r"serve\.capture.*scales to zero"):
        ship_on_aws("old", CAPTURE, "serve.autoscaling={min_count: 0, max_count: 1}")


def event(request, answer, **metadata):
    parts = {"endpointInput": json.dumps(request), "endpointOutput": answer}
    return {
        "captureData": {name: {"data": data, "encoding": "JSON"} for name, data in parts.items()},
        "eventMetadata": {"inferenceTime": "2027-01-02T09:00:00Z", **metadata},
    }


def test_a_record_becomes_the_row_of_a_local_endpoint_or_is_reported(tmp_path):
    call = {"id": "0", "type": "function", "function": {"description": None, "name": "check", "arguments": {"n": 1}}}
    answer = json.dumps({"choices": [{"message": {"tool_calls": [call]}, "finish_reason": "eos_token"}]})
    record = from_sagemaker(event(ASKED, answer), "run")
    assert record == captured_record(ASKED, answer.encode(), "run", 1798880400)
    assert record["messages"][1]["tool_calls"][0]["function"] == {"name": "check", "arguments": '{"n": 1}'}
    assert KEY not in json.dumps(record)

    events = [
        event(ASKED, answer, inferenceId="a client's"),
        event(ASKED, answer, inferenceId="tunegate-own-request"),
        event(ASKED, answer[:-9]),
        event({"inputs": "Hello"}, '[{"generated_text": "Hi"}]'),
        event(chat("long " * 300_000), answer),
        {"captureData": {}},
    ]
    row, *others = read_rows(tiny.write_rows(tmp_path / "a.jsonl", events), "a.jsonl")
    assert isinstance(row, Row)
    assert row.messages == next(read_rows(tiny.write_rows(tmp_path / "b.jsonl", [record]), "b.jsonl")).messages
    assert [each.what.split(", ")[1] for each in others] == [f"line {n}" for n in range(2, 7)]


def test_the_stacks_bucket_expires_the_traffic():
    rules = policy.RESOURCES["Bucket"]["LifecycleConfiguration"]["Rules"]
    assert {"Status": "Enabled", "Prefix": "tunegate-capture/", "ExpirationInDays": CAPTURE_DAYS} in rules


@pytest.mark.parametrize(
    ("engine", "answered_as"),
    [
        ("tgi:3.3.6", "bot"),
        pytest.param("tgi:2.4.0", "/opt/ml/model", marks=pytest.mark.full),
        pytest.param("vllm:0.30.0", "bot", marks=pytest.mark.full),
    ],
)
def test_the_example_request_names_the_pipeline(aws, ship_on_aws, engine, answered_as):
    words = shlex.split(ship_on_aws("old", QUICK, f"serve.engine={engine}").record.endpoint.example_request)
    body = json.loads(words[words.index("--body") + 1])
    assert (body["model"], json.loads(send(aws, body))["model"]) == ("bot", answered_as)
    assert json.loads(send(aws, chat(PROMPT)))["choices"][0]["message"]["content"] == "old news"
