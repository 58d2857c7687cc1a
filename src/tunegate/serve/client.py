"""Asks an OpenAI-style endpoint."""

import json
import shlex
from dataclasses import dataclass
from typing import Any

import httpx

from tunegate.serve.probes import Probe, SmokePlan

# A CPU can be this slow with a large model.
SECONDS_PER_TOKEN = 2
LEAST_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class Reply:
    status: int
    """0 where no usable HTTP answer came."""
    detail: str = ""
    text: str = ""
    finish_reason: str = ""
    tokens: int = 0


def _request(url: str, smoke: SmokePlan, probe: Probe) -> tuple[str, dict[str, Any]]:
    greedy = {"max_tokens": smoke.max_new_tokens, "temperature": 0}
    if smoke.chat:
        return f"{url}/v1/chat/completions", {"messages": list(probe.messages), **greedy}
    return f"{url}/v1/completions", {"prompt": "\n\n".join(message["content"] for message in probe.messages), **greedy}


def ask(url: str, smoke: SmokePlan, probe: Probe) -> Reply:
    address, body = _request(url, smoke, probe)
    timeout = LEAST_TIMEOUT_SECONDS + SECONDS_PER_TOKEN * smoke.max_new_tokens
    try:
        response = httpx.post(address, json=body, timeout=timeout, trust_env=False)
    except httpx.TransportError as error:
        return Reply(0, f"{type(error).__name__}: {error}")
    if response.status_code != 200:
        return Reply(response.status_code, response.text[:300])
    try:
        answer = response.json()
        choice = answer["choices"][0]
        text = choice["message"].get("content") if smoke.chat else choice["text"]
        return Reply(200, "", text or "", str(choice["finish_reason"]), answer["usage"]["completion_tokens"])
    except (ValueError, LookupError, TypeError, AttributeError):
        return Reply(0, f"not a completion: {response.text[:300]}")


def curl_command(url: str, smoke: SmokePlan) -> str:
    address, body = _request(url, smoke, smoke.probes[0])
    return shlex.join(["curl", address, "-H", "Content-Type: application/json", "-d", json.dumps(body)])
