"""Chooses the requests of a pipeline's smoke test."""

from typing import Any

from tunegate.backends.base.host import Host
from tunegate.run.planning import Plan
from tunegate.smoke.probes import SmokePlan, plan_smoke


def plan_smoke_test(host: Host[Any], plan: Plan) -> SmokePlan:
    settings, training = plan.pipeline.serve, plan.training
    assert settings is not None, "only a pipeline that serves has a host"
    questions = [question for question, _ in training.probes] if training else []
    trained_rows = training.data.train if training else None
    total_tokens = host.token_limit(plan.serving, plan.forecast)
    return plan_smoke(settings.smoke, plan.forecast, plan.tokenizer, questions, trained_rows, total_tokens)
