"""Asks an OpenAI-style endpoint."""

import json
import shlex
from dataclasses import dataclass
from typing import Any

import httpx

from tunegate.smoke.probes import Probe, SmokePlan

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
    seconds: float = 0
    reasoning: str = ""


def _request(url: str, smoke: SmokePlan, probe: Probe) -> tuple[str, dict[str, Any]]:
    greedy = {"max_tokens": smoke.new_tokens(probe), "temperature": 0}
    if smoke.chat:
        return f"{url}/v1/chat/completions", {"messages": list(probe.messages), **greedy}
    return f"{url}/v1/completions", {"prompt": probe.text, **greedy}


def ask(url: str, smoke: SmokePlan, probe: Probe) -> Reply:
    address, body = _request(url, smoke, probe)
    timeout = LEAST_TIMEOUT_SECONDS + SECONDS_PER_TOKEN * smoke.max_new_tokens
    try:
        response = httpx.post(address, json=body, timeout=timeout, trust_env=False)
    except httpx.TransportError as error:
        return Reply(0, f"{type(error).__name__}: {error}")
    if response.status_code != 200:
        return Reply(response.status_code, response.text[:300])
    return read_completion(response.content)


def read_completion(content: bytes) -> Reply:
    """An OpenAI-style answer, or the list that TGI gives for `inputs`."""
    try:
        answer, reasoning = json.loads(content), ""
        if isinstance(answer, list):
            text, details = answer[0]["generated_text"], answer[0]["details"]
            reason, tokens = details["finish_reason"], details["generated_tokens"]
        else:
            choice = answer["choices"][0]
            text = choice["message"].get("content") if "message" in choice else choice["text"]
            reasoning = choice.get("message", {}).get("reasoning_content") or choice.get("message", {}).get("reasoning")
            reason, tokens = choice["finish_reason"], answer["usage"]["completion_tokens"]
    except (ValueError, LookupError, TypeError, AttributeError):
        return Reply(0, f"not a completion: {content[:300].decode(errors='replace')}")
    reason = "stop" if reason in ("eos_token", "stop_sequence") else str(reason)
    return Reply(200, "", text or "", reason, tokens, reasoning=reasoning or "")


def curl_command(url: str, smoke: SmokePlan) -> str:
    address, body = _request(url, smoke, smoke.probes[0])
    return shlex.join(["curl", address, "-H", "Content-Type: application/json", "-d", json.dumps(body)])
