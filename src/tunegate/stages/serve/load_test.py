"""Puts an endpoint under a load of streamed requests, and times them."""

import bisect
import math
import random
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

from tunegate.config.pipeline import Load
from tunegate.core.privacy import mask
from tunegate.engines.client.completions import StreamFailed, events_in
from tunegate.stages.data.rows import Message
from tunegate.stages.serve.probes import SPARE_TOKENS, Probe, rendered
from tunegate.stages.serve.sizing.forecasts import LoadResult

ROUNDS = 3
LEAST_REQUESTS = 12
MOST_SECONDS = 120
WORDS = "time year people way day man thing world life hand part child eye place work week case point home water"

Send = Callable[[Probe], Iterable[bytes]]


class Timing(NamedTuple):
    started: float
    first_token: float
    ended: float
    tokens: int


def time_stream(chunks: Iterable[bytes], clock: Callable[[], float] = time.monotonic) -> Timing:
    """Read an answer in OpenAI's form or in TGI's. One that holds an error, or has no end, raises StreamFailed."""
    started = clock()
    first = None
    ended = None
    pieces = 0
    tokens = None
    try:
        for event in events_in(chunks):
            if event.get("error"):
                raise StreamFailed(str(event["error"])[:300])
            choice: dict[str, Any] = next(iter(event.get("choices") or ()), {})
            said = {key: value for key, value in (choice.get("delta") or {}).items() if key != "role"}
            has_token = bool(any(said.values()) or choice.get("text") or event.get("token"))
            is_last = bool(choice.get("finish_reason") or event.get("details"))
            pieces += has_token
            first = clock() if first is None and (has_token or is_last) else first
            ended = clock() if is_last else ended
            tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
    except (ValueError, AttributeError, TypeError) as error:
        raise StreamFailed(f"not a stream of tokens: {error}") from None
    if first is None or ended is None:
        raise StreamFailed("the answer broke off before its end")
    return Timing(started, first, ended, tokens or pieces)


def _prompt_maker(tokenizer: Any, input_tokens: int, question: Sequence[Message]) -> Callable[[int, int], Probe]:
    """Return a function from a seed and an answer's length to a request.

    Words in a random order fill the prompt, so that no cache helps. A real question follows them if there is room,
    because a model that cannot be told to go on may answer mere words with nothing.
    """
    lock = threading.Lock()
    has_room = 2 * rendered(Probe(question), tokenizer).tokens <= input_tokens and question[-1]["role"] == "user"
    *earlier, last = question if has_room else [{"role": "user", "content": ""}]

    def probe_of(words: list[str]) -> Probe:
        filled = {"role": "user", "content": f"{' '.join(words)}\n\n{last['content']}".strip()}
        with lock:
            return rendered(Probe([*earlier, filled]), tokenizer)

    words = random.Random(0).choices(WORDS.split(), k=input_tokens)
    fitting = bisect.bisect(
        range(1, len(words) + 1), input_tokens - SPARE_TOKENS, key=lambda n: probe_of(words[:n]).tokens
    )
    words = words[: max(1, fitting)]

    def make(seed: int, output_tokens: int) -> Probe:
        return replace(probe_of(random.Random(seed).sample(words, len(words))), most_new_tokens=output_tokens)

    return make


def run_load(load: Load, tokenizer: Any, question: Sequence[Message], send: Send) -> LoadResult:
    """Keep `load.concurrency` requests under way, for a few rounds or at most about `MOST_SECONDS`."""
    make = _prompt_maker(tokenizer, load.input_tokens, question)
    clients = load.concurrency
    stop = threading.Event()
    rounds = max(ROUNDS, math.ceil(LEAST_REQUESTS / clients))
    deadline = time.monotonic() + MOST_SECONDS
    timings: list[Timing] = []
    errors: list[str] = []

    def client(number: int) -> int:
        for turn in range(rounds + 1):
            # The first round is not timed. Its answers differ in length, so that the clients then ask at odd times.
            length = load.output_tokens if turn else math.ceil(load.output_tokens * (number + 1) / clients)
            try:
                timing = time_stream(send(make(turn * clients + number, length)))
                timings.extend([timing] if turn else [])
            except StreamFailed as error:
                errors.append(str(error))
                break
            if stop.is_set() or (turn and time.monotonic() > deadline):
                break
        return turn + 1

    pool = ThreadPoolExecutor(clients)
    try:
        requests = sum(pool.map(client, range(clients)))
    finally:  # An interrupt must not wait for a slow endpoint.
        stop.set()
        pool.shutdown(wait=False, cancel_futures=True)
    return summarize(timings, errors, requests)


def summarize(timings: list[Timing], errors: list[str], requests: int) -> LoadResult:
    result = LoadResult(requests=requests, errors=len(errors), first_error=mask(errors[0]) if errors else "")
    if not timings:
        return result
    waits = sorted(1e3 * (each.first_token - each.started) for each in timings)
    speeds = [(t.tokens - 1) / (t.ended - t.first_token) for t in timings if t.tokens > 1 and t.ended > t.first_token]
    tokens = sum(each.tokens for each in timings)
    result.first_token_ms = round(statistics.median(waits), 1)
    result.slow_first_token_ms = round(waits[math.ceil(0.95 * len(waits)) - 1], 1)
    result.tokens_per_second = round(statistics.median(speeds), 2) if speeds else None
    seconds = max(each.ended for each in timings) - min(each.started for each in timings)
    result.total_tokens_per_second = round(tokens / seconds, 2)
    result.mean_output_tokens = round(tokens / len(timings), 1)
    return result
