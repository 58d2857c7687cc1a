"""Asks an OpenAI-style endpoint."""

import json
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import httpx

from tunegate.data.calls import Call
from tunegate.smoke.probes import Probe, SmokePlan

# A CPU can be this slow with a large model.
SECONDS_PER_TOKEN = 2
LEAST_TIMEOUT_SECONDS = 120
STREAM_SECONDS = 300
# Loading the certificates for each request would take longer than a fast first token does.
_tls = cache(httpx.create_ssl_context)


@dataclass(frozen=True)
class Reply:
    status: int
    """The HTTP status, or 0 if no usable answer came."""
    detail: str = ""
    text: str = ""
    finish_reason: str = ""
    tokens: int = 0
    seconds: float = 0
    reasoning: str = ""
    call: Call | None = None
    """The first tool call, if the engine parsed one."""


class StreamFailed(Exception):
    """A streamed request was refused, or its answer broke off."""


def request_body(smoke: SmokePlan, probe: Probe) -> dict[str, Any]:
    greedy = {"max_tokens": smoke.new_tokens(probe), "temperature": 0}
    body = {"messages": list(probe.messages), **greedy} if smoke.chat else {"prompt": probe.text, **greedy}
    return with_tools(body, probe)


def with_tools(body: dict[str, Any], probe: Probe) -> dict[str, Any]:
    """Add the probe's tools to a chat request. A plain prompt has them in its text already."""
    return body | {"tools": list(probe.tools), "tool_choice": "auto"} if probe.tools and "messages" in body else body


def _route(url: str, body: dict[str, Any]) -> str:
    return f"{url}/v1/chat/completions" if "messages" in body else f"{url}/v1/completions"


def ask(url: str, body: dict[str, Any]) -> Reply:
    timeout = LEAST_TIMEOUT_SECONDS + SECONDS_PER_TOKEN * body["max_tokens"]
    try:
        response = httpx.post(_route(url, body), json=body, timeout=timeout, trust_env=False)
    except httpx.TransportError as error:
        return Reply(0, f"{type(error).__name__}: {error}")
    if response.status_code != 200:
        return Reply(response.status_code, response.text[:300])
    return read_completion(response.content)


def stream(url: str, body: dict[str, Any]) -> Iterator[bytes]:
    try:
        with httpx.stream(
            "POST", _route(url, body), json=body, timeout=STREAM_SECONDS, trust_env=False, verify=_tls()
        ) as response:
            if response.status_code != 200:
                raise StreamFailed(f"status {response.status_code}: {response.read()[:300].decode(errors='replace')}")
            yield from response.iter_bytes()
    except httpx.TransportError as error:
        raise StreamFailed(f"{type(error).__name__}: {error}") from None


def read_completion(content: bytes) -> Reply:
    """Parse an OpenAI-style answer, or the list that TGI gives for `inputs`."""
    try:
        answer, reasoning, call = json.loads(content), "", None
        if isinstance(answer, list):
            text, details = answer[0]["generated_text"], answer[0]["details"]
            reason, tokens = details["finish_reason"], details["generated_tokens"]
        else:
            choice = answer["choices"][0]
            text = choice["message"].get("content") if "message" in choice else choice["text"]
            reasoning = choice.get("message", {}).get("reasoning_content") or choice.get("message", {}).get("reasoning")
            call = next(map(_call, choice.get("message", {}).get("tool_calls") or ()), None)
            reason, tokens = choice.get("finish_reason"), (answer.get("usage") or {}).get("completion_tokens", 0)
    except (ValueError, LookupError, TypeError, AttributeError):
        return Reply(0, f"not a completion: {content[:300].decode(errors='replace')}")
    reason = "stop" if reason in ("eos_token", "stop_sequence") else str(reason)
    return Reply(200, "", text or "", reason, tokens, reasoning=reasoning or "", call=call)


def _call(entry: Any) -> Call:
    """Read a parsed call. Its arguments are JSON text, except in older versions of TGI."""
    arguments: Any = entry["function"].get("arguments") or {}
    with suppress(ValueError, TypeError, RecursionError):
        arguments = json.loads(arguments)
    return Call(entry["function"]["name"], arguments)


def curl_command(url: str, body: dict[str, Any]) -> str:
    return shlex.join(["curl", _route(url, body), "-H", "Content-Type: application/json", "-d", json.dumps(body)])
