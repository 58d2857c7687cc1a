"""The serve stage. It is never taken from an earlier run."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tunegate.backends.local import engine as local
from tunegate.backends.local.release import deploy
from tunegate.backends.sagemaker import deploy as aws_deploy
from tunegate.backends.sagemaker import endpoints, invoke
from tunegate.config.pipeline import Serve
from tunegate.core.progress import note
from tunegate.engines.launch import Launch
from tunegate.engines.limits import token_limits
from tunegate.facts.identity import tells_apart
from tunegate.facts.smoke import measure_smoke
from tunegate.report.page import write_report
from tunegate.run.evaluate import probe_answers
from tunegate.run.live import Live
from tunegate.run.state import PipelineRun
from tunegate.smoke import client
from tunegate.smoke.client import Reply
from tunegate.smoke.probes import SmokePlan, plan_smoke
from tunegate.store.releases import Release
from tunegate.store.runs import Endpoint

INVOCATION_SECONDS = 60


def _smoke_plan(run: PipelineRun, settings: Serve) -> SmokePlan:
    plan, training = run.plan, run.plan.training
    limit = token_limits(Launch(plan.forecast, plan.serving)).total_tokens if run.pipeline.serves_on_sagemaker else None
    questions = [question for question, _ in training.probes] if training else []
    trained = training.data.train if training else None
    total_tokens = limit or plan.forecast.geometry.positions
    smoke = plan_smoke(settings.smoke, plan.forecast, plan.tokenizer, questions, trained, total_tokens)
    telling = [pair for pair in probe_answers(run) if tells_apart(pair[1])]
    return smoke.with_identity(telling, plan.tokenizer) if training else smoke


def _ask(run: PipelineRun, smoke: SmokePlan, place: str) -> list[Reply]:
    """`place` is a local endpoint's URL, or the name of one on SageMaker."""
    if not run.pipeline.serves_on_sagemaker:
        return [client.ask(place, smoke, probe) for probe in smoke.requests]
    bodies = (invoke.request_body(run.plan.serving, smoke, probe) for probe in smoke.requests)
    return [invoke.ask(run.account.aws, place, body) for body in bodies]


def _endpoint(run: PipelineRun, smoke: SmokePlan, url: str | None) -> Endpoint:
    name = run.record.name
    if url:
        return Endpoint(name=name, url=url, example_request=client.curl_command(url, smoke))
    body = invoke.request_body(run.plan.serving, smoke, smoke.probes[0])
    return Endpoint(name=name, example_request=invoke.example_command(run.account.aws.region, name, body))


def answering_endpoint(run: PipelineRun, live: Live) -> Endpoint | None:
    """The live release's, if it is still that release which is there, and it generates."""
    assert run.pipeline.serve is not None
    release, smoke = live.release, _smoke_plan(run, run.pipeline.serve)
    if isinstance(release, Release):
        url, probe = local.url(release), replace(smoke.probes[0], most_new_tokens=1)
        answers = local.is_running(release) and client.ask(url, smoke, probe).status == 200
    else:
        url, aws, name = None, run.account.aws, run.record.name
        is_there = endpoints.serves(endpoints.Endpoint(aws, name).settled(), release.name)
        answers = is_there and invoke.ask(aws, name, release.example_request).status == 200
    return _endpoint(run, smoke, url) if answers else None


def _approval(run: PipelineRun, settings: Serve) -> Callable[[], None] | None:
    if not settings.approval or not (approve := run.options.approve):
        return None

    def ask() -> None:
        run.record.stage = "approval"
        write_report(run.stored)
        run.save()
        approve(run.stored, settings.approval_hours)
        run.record.stage = "serve"
        run.save()

    return ask


def _smoke_test(run: PipelineRun, smoke: SmokePlan, gate: str, place: str) -> None:
    replies = _ask(run, smoke, place)
    run.enforce({gate: run.plan.gate.judge(measure_smoke(smoke, replies))})
    if (longest := max(replies, key=lambda reply: reply.tokens)).seconds:
        tokens = INVOCATION_SECONDS * longest.tokens / longest.seconds
        note(f"at this speed, about {tokens:,.0f} tokens fit in the 60 seconds that SageMaker gives an answer")


def serve(run: PipelineRun) -> None:
    plan, settings = run.plan, run.pipeline.serve
    assert settings is not None
    with run.stage("serve"):
        smoke, approve, url = _smoke_plan(run, settings), _approval(run, settings), None
        test = partial(_smoke_test, run, smoke)
        if run.pipeline.serves_on_sagemaker:
            example = invoke.request_body(plan.serving, smoke, smoke.probes[0])
            aws_deploy.deploy(run.account, run.stored, plan.serving, plan.gate, settings, example, test, approve)
        else:
            url = local.url(deploy(run.stored, plan.serving, plan.gate, settings.port, test, approve))
        run.record.endpoint = _endpoint(run, smoke, url)
