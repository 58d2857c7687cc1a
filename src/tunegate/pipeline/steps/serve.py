"""The serve stage, with its smoke and load tests. Its result is never taken from an earlier run."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from tunegate.backends.host import Body, Host, NewRelease
from tunegate.backends.release import deploy
from tunegate.config.pipeline import Load
from tunegate.core.privacy import mask
from tunegate.core.progress import note
from tunegate.engines.client.completions import Reply
from tunegate.engines.families import family_of
from tunegate.gate.facts import Table
from tunegate.pipeline.context import RunContext
from tunegate.pipeline.plan.planning import Plan, plan_smoke_test
from tunegate.pipeline.plan.training_plan import PROBES
from tunegate.pipeline.report.page import write_report
from tunegate.pipeline.steps.evaluate import Approved
from tunegate.stages.data.rows import Row
from tunegate.stages.serve import traffic
from tunegate.stages.serve.adapter_identity import ScoredToken, measure_adapter, tokens_of
from tunegate.stages.serve.load_test import run_load
from tunegate.stages.serve.measure import measure_smoke, tells_apart
from tunegate.stages.serve.probes import Probe, SmokePlan, rendered
from tunegate.stages.serve.served_scores import AT_ONCE, Asking, measure_served, served_lines
from tunegate.stages.serve.sizing.forecasts import LoadResult
from tunegate.store.receipts import require_receipt
from tunegate.store.runs import AnswerPair, Endpoint


def _run_load_test(host: Host[Any], address: str, plan: Plan, smoke: SmokePlan, load: Load) -> LoadResult:
    can_go_on = family_of(plan.serving.engine).traits.ignores_stop and host.engine.follows_plan
    options = {"stream": True} | ({"ignore_eos": True, "stream_options": {"include_usage": True}} if can_go_on else {})

    def send(probe: Probe) -> Iterator[bytes]:
        return host.engine.stream(address, host.engine.request_body(plan.serving, smoke, probe) | options)

    note(f"sending {load}")
    result = run_load(load, plan.rows.tokenizer, smoke.probes[0].messages, send)
    if result.first_token_ms is not None:
        speed = f", then {result.tokens_per_second:,.0f} tokens a second" if result.tokens_per_second else ""
        note(f"under load: the first token after {result.first_token_ms:,.0f} ms{speed}")
    return result


def _adapter_identity(
    run: RunContext, host: Host[Any], address: str, plan: Plan, smoke: SmokePlan, approved: Approved
) -> dict[str, Table]:
    release = next(each for each in host.history.releases if each.run_id == run.record.run_id)
    if not (others := host.other_models(release)):
        return {}
    tokens = tokens_of(approved.trained.result.probes) if approved.trained else []
    for probe in smoke.probes[:PROBES] if not tokens else ():
        ids = plan.rows.tokenizer(probe.text)["input_ids"]
        tokens += [ScoredToken(ids[:end]) for end in range(2, len(ids) + 1)]
    fitting = [each for each in tokens if not smoke.total_tokens or len(each.tokens) < smoke.total_tokens]
    bits = 8 if plan.serving.quantize or plan.pipeline.export.quantize else 16
    return {"adapter_likeness": measure_adapter(fitting, host.engine.ask, address, others, bits)}


def _served_scores(
    run: RunContext, host: Host[Any], address: str, plan: Plan, smoke: SmokePlan, approved: Approved
) -> dict[str, Table]:
    """`transformers serve` is left out, as it computes with the library that evaluated."""
    held_out = plan.evaluation.held_out
    if not (host.engine.follows_plan and held_out.metrics and approved.evaluation):
        return {}
    evaluated = approved.evaluation.results["tuned"]

    def ask(probe: Probe) -> Reply:
        return host.engine.ask(address, host.engine.request_body(plan.serving, smoke, probe))

    asking = Asking(smoke, plan.rows.tokenizer, approved.answer_tokens, plan.serving.tools, ask)
    served = asking.results(held_out.rows, evaluated)
    note(f"the endpoint answered {len(served):,} of the {len(held_out.rows):,} held-out rows")
    lines = served_lines(held_out.rows, served, evaluated, held_out.metrics, list(plan.pipeline.quality.min))
    figures = {line.score: line.figures["tuned"] for line in lines}
    for line in run.record.scorecard.of("held_out") if run.record.scorecard else ():
        if line.score in figures:
            line.figures["served"] = figures[line.score]
    for score, values in run.record.metrics.answers.items() if run.record.metrics else ():
        if score in figures:
            values["served"] = figures[score].value
    return measure_served(lines)


def _traffic(run: RunContext, host: Host[Any], address: str, plan: Plan, smoke: SmokePlan) -> dict[str, Table]:
    if (captured := host.captured(plan.pipeline.system)) is None:
        return {}
    tokenizer = plan.rows.tokenizer

    def room(row: Row) -> int:
        """Allow well over the recorded answer, so that only a model that runs on is cut off."""
        wanted = max(smoke.max_new_tokens, 4 * len(tokenizer(json.dumps(row.messages[-1]))["input_ids"]))
        probe = Probe(row.messages[:-1], tools=row.tools or (), most_new_tokens=wanted)
        with suppress(ValueError):  # If the new template refuses the request, so will the endpoint.
            probe = rendered(probe, tokenizer)
        return smoke.new_tokens(probe)

    example = host.engine.request_body(plan.serving, smoke, smoke.probes[0])
    named = {"model": example["model"]} if "model" in example else {}  # Older versions of TGI demand a name.

    def ask(body: Body) -> Reply:
        return host.engine.ask(address, named | body)

    at_once = AT_ONCE if host.engine.follows_plan else 1  # `transformers serve` would make the others time out.
    replayed = traffic.replay(traffic.sample_of(captured), ask, room, at_once)
    note(f"the candidate answered {len(replayed):,} of the live release's captured requests")
    faults = traffic.count_faults(replayed)
    for each in faults:
        if each.answers > each.live_answers:
            note(f"{each.fault}: {each.answers:,}, where the live release had {each.live_answers:,}")
    changed = (map(mask, texts) for texts in traffic.most_changed(replayed))
    run.record.traffic = [AnswerPair(prompt=prompt, base=live, tuned=new) for prompt, live, new in changed]
    return {"traffic": faults or traffic.NO_TRAFFIC}


def serve(run: RunContext, plan: Plan, approved: Approved) -> Endpoint:
    host = run.backends.host
    trained = approved.trained
    assert host is not None, "only a pipeline with a serve section has this stage"
    with run.stage("serve"):
        smoke = plan_smoke_test(host, plan)
        load = run.pipeline.serve.load if run.pipeline.serve else None
        if trained:
            telling = [(question, answers) for question, answers in approved.known_answers if tells_apart(answers)]
            smoke = smoke.with_identity(telling, plan.rows.tokenizer)
        bodies = [host.engine.request_body(plan.serving, smoke, probe) for probe in smoke.requests]

        is_first_test = True

        def smoke_test(gate: str, address: str) -> None:
            nonlocal is_first_test
            replies = [host.engine.ask(address, body) for body in bodies]
            others: dict[str, Table] = {}
            if is_first_test and all(reply.status == 200 for reply in replies[: len(smoke.probes)]):
                others |= _adapter_identity(run, host, address, plan, smoke, approved)
                others |= _served_scores(run, host, address, plan, smoke, approved)
                others |= _traffic(run, host, address, plan, smoke)
            report = plan.gate.judge(measure_smoke(smoke, replies, others=others))
            if load and is_first_test and not report.errors:
                run.record.load = _run_load_test(host, address, plan, smoke, load)
                report = plan.gate.judge(measure_smoke(smoke, replies, (load, run.record.load), others))
            is_first_test = False
            run.enforce({gate: report})
            longest = max(replies, key=lambda reply: reply.tokens)
            if host.traits.answer_seconds and longest.seconds:
                tokens = host.traits.answer_seconds * longest.tokens / longest.seconds
                limit = f"the {host.traits.answer_seconds} seconds that this endpoint gives an answer"
                note(f"at this speed, about {tokens:,.0f} tokens fit in {limit}")

        digest = host.digest(approved.model)
        new = NewRelease(
            run_id=run.record.run_id,
            model=approved.model,
            receipt=require_receipt(approved.receipt, approved.model, plan.serving, plan.gate, digest),
            example_request=bodies[0],
            release_key=plan.release_inputs.key(),
            training_key=trained.key if trained else None,
            weights=trained.digest if trained else None,
            scores=approved.scores,
            evidence=approved.evidence,
            count=plan.placement.count,
        )
        release = deploy(host, new, smoke_test, _approval(run))
        run.record.endpoint = endpoint = host.endpoint(release, bodies[0])
    return endpoint


def _approval(run: RunContext) -> Callable[[], None] | None:
    settings = run.pipeline.serve
    approve = run.options.approve
    if not settings or not settings.approval or not approve:
        return None

    def ask() -> None:
        run.record.stage = "approval"
        write_report(run.stored)
        run.save()
        approve(run.stored, settings.approval_hours)
        run.record.stage = "serve"
        run.save()

    return ask
