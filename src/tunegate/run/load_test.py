"""Puts a release under the load of `serve.load`."""

from collections.abc import Iterator
from typing import Any

from tunegate.backends.base.host import Host
from tunegate.config.load import Load
from tunegate.core.progress import note
from tunegate.engines.families import family_of
from tunegate.run.planning import Plan
from tunegate.smoke.load import run_load
from tunegate.smoke.probes import Probe, SmokePlan
from tunegate.store.sizing import LoadResult


def load_endpoint(host: Host[Any], address: str, plan: Plan, smoke: SmokePlan, load: Load) -> LoadResult:
    can_go_on = family_of(plan.serving.engine).traits.ignores_stop and not host.serves_with_transformers
    options = {"stream": True} | ({"ignore_eos": True, "stream_options": {"include_usage": True}} if can_go_on else {})

    def send(probe: Probe) -> Iterator[bytes]:
        return host.stream(address, host.request_body(plan.serving, smoke, probe) | options)

    note(f"sending {load}")
    result = run_load(load, plan.tokenizer, smoke.probes[0].messages, send)
    if result.first_token_ms is not None:
        speed = f", then {result.tokens_per_second:,.0f} tokens a second" if result.tokens_per_second else ""
        note(f"under load: the first token after {result.first_token_ms:,.0f} ms{speed}")
    return result
