"""Asks an OpenAI-style API: a release's own server, or one that tunegate did not start, such as a judge."""

import json
import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from urllib3 import Retry
from urllib3.exceptions import HTTPError

from tunegate.core.errors import ConfigError, StageFailed, TransientFailure
from tunegate.core.privacy import MASK, mask, quote
from tunegate.model.tokenizer.chat_format import Call

# A CPU can be this slow with a large model.
SECONDS_PER_TOKEN = 2
LEAST_TIMEOUT_SECONDS = 120
STREAM_SECONDS = 300
KEPT_CONNECTIONS = 8
TIMEOUT_SECONDS = 600
BUSY_STATUSES = (408, 429, 500, 502, 503, 504, 529)
# The pauses double up to 32 seconds, unless the server names one in Retry-After.
RETRIES = Retry(
    total=6,
    connect=3,
    read=2,
    allowed_methods=None,
    status_forcelist=BUSY_STATUSES,
    backoff_factor=1,
    raise_on_status=False,
    retry_after_max=300,
)
PARALLEL_REQUESTS = 4
OWN_REQUEST = "tunegate-own-request"
"""This User-Agent, or on SageMaker this inference id, keeps tunegate's requests out of the captured rows."""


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
    calls: Sequence[Call] = ()
    """The tool calls that the engine parsed."""
    log_probabilities: Sequence[float | None] = ()
    """Those of a plain completion's tokens, if they were asked for."""

    @property
    def call(self) -> Call | None:
        return next(iter(self.calls), None)


class StreamFailed(Exception):
    """A streamed request was refused, or its answer broke off."""


def route(api: str, body: dict[str, Any]) -> str:
    return f"{api}/chat/completions" if "messages" in body else f"{api}/completions"


def new_session(retries: Retry | int = 0, *, uses_proxies: bool = False) -> requests.Session:
    """Return a client that keeps its connections. Several threads may use it at once."""
    session = requests.Session()
    session.trust_env = uses_proxies
    session.auth = lambda request: request  # Otherwise a password in .netrc would take the key's place.
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(pool_maxsize=KEPT_CONNECTIONS, max_retries=retries))
    return session


def send(session: requests.Session, api: str, body: dict[str, Any], seconds: float, key: str = "") -> Reply:
    """Send a request to the API whose routes lie below `api`. A failure is a reply too."""
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        response = session.post(route(api, body), json=body, headers=headers, timeout=seconds, allow_redirects=False)
    except requests.RequestException as error:
        return Reply(0, _failure(error))
    if response.status_code == 200 and (reply := read_completion(response.content)).status == 200:
        return reply
    # Some servers repeat a key that they refuse, and some gateways do so with status 200.
    text = response.content.decode(errors="replace")
    detail = mask(text.replace(key, MASK) if key else text)[:300]
    if response.status_code == 200:
        return Reply(0, f"not a completion: {detail}")
    return Reply(response.status_code, detail)


def _failure(error: BaseException) -> str:
    while error.__context__:  # The libraries wrap the cause several times over.
        error = error.__context__
    return mask(f"{type(error).__name__}: {error}")


def with_model(address: str, body: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    url, _, model = address.partition("#")
    return url, body | ({"model": model} if model else {})


def ask(address: str, body: dict[str, Any]) -> Reply:
    """Ask a server of tunegate's own, at URL or URL#MODEL. Its failures are measured, so nothing is sent again."""
    url, body = with_model(address, body)
    with new_session() as session:
        return send(session, f"{url}/v1", body, LEAST_TIMEOUT_SECONDS + SECONDS_PER_TOKEN * body["max_tokens"])


def stream(address: str, body: dict[str, Any]) -> Iterator[bytes]:
    url, body = with_model(address, body)
    try:
        with (
            new_session() as session,
            session.post(route(f"{url}/v1", body), json=body, timeout=STREAM_SECONDS, stream=True) as response,
        ):
            if response.status_code != 200:
                raise StreamFailed(f"status {response.status_code}: {response.content[:300].decode(errors='replace')}")
            yield from iter(partial(response.raw.read1, decode_content=True), b"")
    except (requests.RequestException, HTTPError) as error:
        raise StreamFailed(_failure(error)) from None


def events_in(chunks: Iterable[bytes]) -> Iterator[Any]:
    """Yield each line's JSON, from server-sent events or JSON lines. SageMaker splits them anywhere."""
    rest = b""
    for chunk in chain(chunks, [b"\n"]):
        *lines, rest = (rest + chunk).split(b"\n")
        yield from (json.loads(text) for line in lines if (text := line.removeprefix(b"data:").strip())[:1] == b"{")


def _text(content: Any) -> str:
    """Read a message's content, which is a text, a list of parts or null."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type") in ("text", "output_text"))
    if not isinstance(content, str | None):
        raise TypeError
    return content or ""


def read_completion(content: bytes) -> Reply:
    """Parse an OpenAI-style answer, or the list that TGI gives for `inputs`."""
    try:
        answer = json.loads(content)
        if isinstance(answer, list):
            message = {"content": answer[0]["generated_text"]}
            choice = {}
            reason = answer[0]["details"]["finish_reason"]
            tokens = answer[0]["details"]["generated_tokens"]
        else:
            choice = answer["choices"][0]
            message = choice["message"] if "message" in choice else {"content": choice["text"]}
            reason = choice.get("finish_reason")
            tokens = (answer.get("usage") or {}).get("completion_tokens", 0)
        return Reply(
            status=200,
            text=_text(message.get("content")),
            finish_reason="stop" if reason in ("eos_token", "stop_sequence") else str(reason),
            tokens=tokens,
            reasoning=_text(message.get("reasoning_content") or message.get("reasoning")),
            calls=tuple(map(_call, message.get("tool_calls") or ())),
            log_probabilities=tuple((choice.get("logprobs") or {}).get("token_logprobs") or ()),
        )
    except (RecursionError, ValueError, LookupError, TypeError, AttributeError):
        return Reply(0, f"not a completion: {content[:300].decode(errors='replace')}")


def _call(entry: Any) -> Call:
    """Read a parsed call. Its arguments are JSON text, except in older versions of TGI."""
    arguments: Any = entry["function"].get("arguments") or {}
    with suppress(ValueError, TypeError, RecursionError):
        arguments = json.loads(arguments)
    return Call(entry["function"]["name"], arguments)


def curl_command(url: str, body: dict[str, Any], key_variable: str | None) -> str:
    words = ["curl", route(f"{url}/v1", body), "-H", "Content-Type: application/json", "-d", json.dumps(body)]
    # The shell takes the first of the variable's keys.
    return shlex.join(words) + (f' -H "Authorization: Bearer ${{{key_variable}%%,*}}"' if key_variable else "")


Item = TypeVar("Item")
Result = TypeVar("Result")


class ChatApi:
    def __init__(self, url: str, model: str | None = None, key_variable: str | None = None) -> None:
        """`url` is the address up to the routes, such as https://HOST/v1."""
        self.url = url
        self.model = model
        self._key_variable = key_variable
        is_local = urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
        self._session = new_session(RETRIES, uses_proxies=not is_local)
        self._session.headers["User-Agent"] = OWN_REQUEST

    def _key(self) -> str:
        key = os.environ.get(self._key_variable, "").strip() if self._key_variable else ""
        if self._key_variable and not (key and key.isascii() and key.isprintable()):
            message = f"The variable {self._key_variable} is not set, or holds no key."
            raise ConfigError.of("config.invalid", self.url, message, "Set it where tunegate or its worker runs.")
        return key

    def ask(self, body: dict[str, Any]) -> Reply:
        """Send a request. Raise TransientFailure if the server stays busy or out of reach."""
        named = body | ({"model": self.model} if self.model else {})
        reply = send(self._session, self.url, named, TIMEOUT_SECONDS, self._key())
        if reply.status in BUSY_STATUSES or (not reply.status and not reply.detail.startswith("not a completion")):
            raise TransientFailure(refusal(self.url, reply).report)
        return reply


def in_parallel(ask: Callable[[Item], Result], items: Iterable[Item], at_once: int = PARALLEL_REQUESTS) -> list[Result]:
    """Ask about a few items at a time. A failure or Ctrl-C ends that at once, whatever the others wait for."""
    # Unlike an executor's threads, these do not keep the process from exiting.
    with ThreadPool(at_once) as pool:
        answered = pool.imap_unordered(lambda numbered: (numbered[0], ask(numbered[1])), enumerate(items))
        return [result for _, result in sorted(answered, key=lambda numbered: numbered[0])]


def refusal(address: str, reply: Reply) -> StageFailed:
    status = f"status {reply.status}: " if reply.status else ""
    remedy = "Mend what the server names. Check the address, the model's name and the key, and that the server is up."
    if reply.status == 401:
        remedy = "Put its key in TUNEGATE_ENDPOINT_KEY or, for a judge, in the variable that key_variable names."
    return StageFailed.of("endpoint.failed", address, quote(f"It gave no answer ({status}", reply.detail, ")."), remedy)
