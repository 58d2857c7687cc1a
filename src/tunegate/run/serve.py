"""The serve stage. Its result is never taken from an earlier run."""

from collections.abc import Callable

from tunegate.backends.base.host import NewRelease
from tunegate.backends.base.release import deploy
from tunegate.core.progress import note
from tunegate.facts.identity import tells_apart
from tunegate.facts.smoke import measure_smoke
from tunegate.gate.receipt import require_receipt
from tunegate.report.page import write_report
from tunegate.run.context import RunContext
from tunegate.run.evaluate import Approved
from tunegate.run.load_test import load_endpoint
from tunegate.run.planning import Plan
from tunegate.run.smoke_plan import plan_smoke_test
from tunegate.store.runs import Endpoint


def serve(run: RunContext, plan: Plan, approved: Approved) -> Endpoint:
    host, trained = run.backends.host, approved.trained
    assert host is not None, "only a pipeline with a serve section has this stage"
    with run.stage("serve"):
        smoke, load = plan_smoke_test(host, plan), run.pipeline.serve.load if run.pipeline.serve else None
        if trained:
            telling = [(question, answers) for question, answers in approved.known_answers if tells_apart(answers)]
            smoke = smoke.with_identity(telling, plan.tokenizer)
        bodies = [host.request_body(plan.serving, smoke, probe) for probe in smoke.requests]

        def smoke_test(gate: str, address: str) -> None:
            replies = [host.ask(address, body) for body in bodies]
            report = plan.gate.judge(measure_smoke(smoke, replies))
            if load and not run.record.load and not report.errors:  # The load comes once, at the first test.
                run.record.load = load_endpoint(host, address, plan, smoke, load)
                report = plan.gate.judge(measure_smoke(smoke, replies, (load, run.record.load)))
            run.enforce({gate: report})
            longest = max(replies, key=lambda reply: reply.tokens)
            if host.answer_seconds and longest.seconds:
                tokens = host.answer_seconds * longest.tokens / longest.seconds
                limit = f"the {host.answer_seconds} seconds that this endpoint gives an answer"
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
    settings, approve = run.pipeline.serve, run.options.approve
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
