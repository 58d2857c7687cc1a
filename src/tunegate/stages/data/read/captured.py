"""The rows that an endpoint keeps of its traffic: how one is made of a request and its answer, and read again."""

import base64
import json
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from tunegate.core.privacy import mask
from tunegate.engines.client.completions import OWN_REQUEST, events_in
from tunegate.stages.data.read.forms import to_row
from tunegate.stages.data.rows import REASONING_KEYS, Message, Row, read_json

# A candidate is asked with a request's other keys, as any of them may change the answer.
NOT_REPLAYED = (
    *("model", "messages", "prompt", "tools", "stream", "stream_options", "n", "best_of"),
    *("echo", "logprobs", "top_logprobs", "prompt_logprobs", "user", "safety_identifier", "metadata", "store"),
)
# TGI has the last two names for a natural end.
SOUND_ENDS = ("stop", "tool_calls", "eos_token", "stop_sequence")
MOST_ROW_BYTES = 1 << 20


class Capture(BaseModel):
    format: Literal[1] = 1
    release: str
    time: int
    finish_reason: str
    options: dict[str, Any]


class Captured(NamedTuple):
    row: Row
    capture: Capture

    @classmethod
    def of(cls, record: Mapping[str, Any], system: str | None) -> "Captured":
        return cls(to_row("", record, usual_system=system), Capture.model_validate(record["capture"]))


def _add_delta(message: Message, calls: dict[int, Any], delta: Mapping[str, Any]) -> None:
    for key in ("content", *REASONING_KEYS):
        if delta.get(key):
            message[key] = message.get(key, "") + delta[key]
    for number, part in enumerate(delta.get("tool_calls") or ()):
        call = calls.setdefault(part.get("index", number), {"type": "function", "function": {}})
        call |= {"id": part["id"]} if part.get("id") else {}
        for key in ("name", "arguments"):
            piece = (part.get("function") or {}).get(key)
            text = json.dumps(piece) if isinstance(piece, dict) else piece  # Older versions of TGI give an object.
            call["function"][key] = call["function"].get(key, "") + (text or "")


def _first_answer(content: bytes, *, is_stream: bool) -> tuple[Message, str | None]:
    """Join the first choice of an answer or of its events, and return it with the reason why it ended."""
    message: Message = {"role": "assistant", "content": ""}
    calls: dict[int, Any] = {}
    reason = None
    for part in events_in([content]) if is_stream else [json.loads(content)]:
        for choice in (choice for choice in part.get("choices") or () if not choice.get("index")):
            _add_delta(message, calls, choice.get("message") or choice.get("delta") or {"content": choice.get("text")})
            reason = choice.get("finish_reason") or reason
    return message | ({"tool_calls": list(calls.values())} if calls else {}), reason


def _masked(value: Any, key: str = "") -> Any:
    """Mask each text by itself, as JSON's escapes would hide a key. A call's arguments are JSON within JSON."""
    if isinstance(value, dict):
        return {name: _masked(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_masked, value))
    if isinstance(value, str) and key == "arguments" and (parsed := read_json(value)) != _masked(parsed):
        return json.dumps(_masked(parsed), ensure_ascii=False)
    return mask(value) if isinstance(value, str) else value


def captured_record(
    request: Mapping[str, Any], content: bytes, release: str, seconds: float | None = None
) -> dict[str, Any] | None:
    """Return the row for a request and its answer, or None if that broke off or the row could not be read again."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        answer, reason = _first_answer(content, is_stream=bool(request.get("stream")))
        if "messages" in request:
            # The earlier answers of a conversation have rows of their own.
            turns = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in request["messages"]]
            record = {"messages": [*turns, answer]} | ({"tools": request["tools"]} if request.get("tools") else {})
        else:
            record = {"prompt": request["prompt"], "completion": answer["content"]}
        row = to_row("", record)
        is_sound = reason in SOUND_ENDS and row.shortest_answer_characters and not row.disorder
        options = {key: value for key, value in request.items() if key not in NOT_REPLAYED and value is not None}
        options |= {key: int(options[key]) for key in ("max_tokens", "max_completion_tokens") if key in options}
        capture = Capture(release=release, time=int(seconds or time.time()), finish_reason=reason, options=options)
        # A false label leaves the row out of training.
        record = _masked(record | ({} if is_sound else {"label": False}) | {"capture": capture.model_dump()})
        return record if len(json.dumps(record)) <= MOST_ROW_BYTES else None
    return None


def _payload(part: Mapping[str, str]) -> bytes:
    return base64.b64decode(part["data"]) if part["encoding"] == "BASE64" else part["data"].encode()


def from_sagemaker(event: Any, release: str = "") -> dict[str, Any]:
    """Return the row for a record of SageMaker's data capture. Raise ValueError, which says why, if it has none."""
    with suppress(LookupError, TypeError, AttributeError, RecursionError, ValueError):
        metadata = event["eventMetadata"]
        if metadata.get("inferenceId") != OWN_REQUEST:
            request = json.loads(_payload(event["captureData"]["endpointInput"]))
            answer = _payload(event["captureData"]["endpointOutput"])
            seconds = datetime.fromisoformat(metadata["inferenceTime"]).timestamp()
            if record := captured_record(request, answer, release, seconds):
                return record
    raise ValueError("a request that is tunegate's own, or is no chat or completion with a whole answer")


def read_captured(folder: Path, release: str, system: str | None) -> Iterator[Captured]:
    """Yield what one release answered, the newest first."""
    for path in sorted(folder.glob("*.jsonl"), reverse=True):
        lines = []
        with suppress(OSError):  # The proxy may just have removed it.
            lines = path.read_bytes().split(b"\n")
        for line in (line for line in reversed(lines) if release.encode() in line):
            with suppress(ValueError, LookupError, TypeError):  # The last line may be half written.
                if (captured := Captured.of(json.loads(line), system)).capture.release == release:
                    yield captured
