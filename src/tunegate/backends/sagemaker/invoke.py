"""Asks a SageMaker endpoint, in the form that its engine version takes."""

import json
import shlex
import time
from dataclasses import replace
from typing import Any

from tunegate.backends.sagemaker import waiting
from tunegate.backends.sagemaker.client import Aws, Refused
from tunegate.core.errors import TransientFailure
from tunegate.engines.families import family_of
from tunegate.engines.plan import ServingPlan
from tunegate.smoke.client import Reply, read_completion, with_tools
from tunegate.smoke.probes import Probe, SmokePlan

TIMED_OUT = "SageMaker allows an answer 60 seconds. Lower serve.smoke.max_new_tokens, or use faster GPUs"


def request_body(plan: ServingPlan, smoke: SmokePlan, probe: Probe) -> dict[str, Any]:
    messages = probe.messages if smoke.chat else None
    return with_tools(family_of(plan.engine).request_body(plan, probe.text, messages, smoke.new_tokens(probe)), probe)


def _send(aws: Aws, endpoint: str, body: dict[str, Any]) -> Reply:
    request = {"EndpointName": endpoint, "ContentType": "application/json", "Body": json.dumps(body)}
    started = time.monotonic()
    try:
        content = aws.call("sagemaker-runtime", "invoke_endpoint", **request)["Body"].read()
    except TransientFailure as error:
        if "Read timeout" in str(error):
            return Reply(0, TIMED_OUT)
        raise
    except Refused as error:
        if error.code != "ModelError":
            raise
        if "invocation timed out" in error.message:
            return Reply(0, TIMED_OUT)
        return Reply(
            error.reply.get("OriginalStatusCode") or 0, (error.reply.get("OriginalMessage") or error.message)[:300]
        )
    return replace(read_completion(content), seconds=time.monotonic() - started)


def ask(aws: Aws, endpoint: str, body: dict[str, Any]) -> Reply:
    return waiting.with_retries(lambda: _send(aws, endpoint, body))


def example_command(region: str, endpoint: str, body: dict[str, Any]) -> str:
    words = ["aws", "sagemaker-runtime", "invoke-endpoint", "--region", region, "--endpoint-name", endpoint]
    words += ["--content-type", "application/json", "--cli-binary-format", "raw-in-base64-out"]
    return shlex.join([*words, "--body", json.dumps(body), "/dev/stdout"])
