"""An engine's container on SageMaker: the plan that launches it, and requests in the form that its version takes."""

import json
import shlex
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tunegate.backends.host import Body, named_target
from tunegate.backends.sagemaker.aws.client import Aws, Refused, explained, wait_until, with_retries
from tunegate.backends.sagemaker.aws.images import with_image
from tunegate.backends.sagemaker.state.connection import Connection
from tunegate.config.pipeline import Serve
from tunegate.core.errors import StageFailed, TransientFailure, TunegateError
from tunegate.core.progress import note
from tunegate.engines.catalog import MODEL_FOLDER
from tunegate.engines.client.completions import OWN_REQUEST, Reply, StreamFailed, read_completion
from tunegate.engines.families import family_of, name_variable
from tunegate.engines.plan import Hardware, ServingPlan
from tunegate.stages.serve.probes import Probe, SmokePlan, with_tools

WAKE_SECONDS = 3600
TIMED_OUT = "SageMaker allows an answer 60 seconds. Lower serve.smoke.max_new_tokens, or use faster GPUs"


@dataclass
class ContainerEngine:
    """Implements `ServingEngine` for an engine's container on SageMaker."""

    connection: Connection
    own_image: str | None
    has_component: Callable[[str], bool]
    follows_plan = True
    needs_causal_model = False

    def target(self, serve: Serve) -> tuple[str, Hardware]:
        return named_target(serve)

    def launch_plan(self, plan: ServingPlan, name: str, *, chat: bool) -> ServingPlan:
        try:
            region: str | None = self.connection.aws.region
        except StageFailed:  # The `aws` gate reports this, and the model can still be judged.
            region = self.connection.settings.region if self.connection.settings else None
        # All that the plan decided is stated in the container's own variables.
        family = family_of(plan.engine)
        env = dict.fromkeys(filter(None, [name_variable(plan)]), name)
        env |= family.launch_variables(plan, MODEL_FOLDER, chat=chat)
        return with_image(plan.model_copy(update={"backend": "sagemaker", "env": env}), region, self.own_image)

    def request_body(self, plan: ServingPlan, smoke: SmokePlan, probe: Probe) -> Body:
        messages = probe.messages if smoke.chat else None
        body = family_of(plan.engine).request_body(plan, probe.text, messages, smoke.new_tokens(probe))
        if "model" in body:  # TGI takes any name, and the smoke test shows that it takes the one that clients send.
            body["model"] = self.connection.name
        return with_tools(body, probe)

    def ask(self, address: str, body: Body) -> Reply:
        return ask(self.connection.aws, address, body, component=self.has_component(address))

    def stream(self, address: str, body: Body) -> Iterator[bytes]:
        from urllib3.exceptions import HTTPError

        request = _request(address, body, component=self.has_component(address))
        try:
            with explained("sagemaker-runtime:invoke_endpoint_with_response_stream"):
                client = self.connection.aws.client("sagemaker-runtime")
                for event in client.invoke_endpoint_with_response_stream(**request)["Body"]:
                    yield event["PayloadPart"]["Bytes"]
        except TunegateError as error:
            raise StreamFailed(error.report.errors[0].message) from None
        except HTTPError as error:  # botocore does not wrap the errors of a stream that it is reading.
            raise StreamFailed(str(error)) from None


def _request(endpoint: str, body: Body, *, component: bool) -> dict[str, str]:
    request = {"EndpointName": endpoint, "InferenceId": OWN_REQUEST}
    request |= {"ContentType": "application/json", "Body": json.dumps(body)}
    return request | ({"InferenceComponentName": endpoint} if component else {})


def _send(aws: Aws, request: dict[str, str]) -> Reply | None:
    """Return the reply, or None while the endpoint sleeps."""
    started = time.monotonic()
    try:
        content = aws.call("sagemaker-runtime", "invoke_endpoint", **request)["Body"].read()
    except TransientFailure as error:
        if "Read timeout" in str(error):
            return Reply(0, TIMED_OUT)
        raise
    except Refused as error:
        if "has no capacity" in error.message:
            return None
        if error.code != "ModelError":
            raise
        if "invocation timed out" in error.message:
            return Reply(0, TIMED_OUT)
        detail = error.reply.get("OriginalMessage") or error.message
        return Reply(error.reply.get("OriginalStatusCode") or 0, detail[:300])
    return replace(read_completion(content), seconds=time.monotonic() - started)


def ask(aws: Aws, endpoint: str, body: Body, *, component: bool = False) -> Reply:
    """Ask once. A sleeping endpoint is woken by the requests that it refuses, and so is asked until it answers."""
    request = _request(endpoint, body, component=component)
    if reply := with_retries(lambda: _send(aws, request)):
        return reply
    note(f"{endpoint} is asleep, and takes minutes to wake")
    return wait_until(lambda: _send(aws, request), endpoint, WAKE_SECONDS)


def example_command(region: str, endpoint: str, body: Body, *, component: bool = False) -> str:
    words = ["aws", "sagemaker-runtime", "invoke-endpoint", "--region", region, "--endpoint-name", endpoint]
    words += ["--inference-component-name", endpoint] * component
    words += ["--content-type", "application/json", "--cli-binary-format", "raw-in-base64-out"]
    return shlex.join([*words, "--body", json.dumps(body), "/dev/stdout"])
