"""The validate stage, which judges the export anew in every run."""

from dataclasses import dataclass

from tunegate.gate.validation import judge_files
from tunegate.run.context import RunContext
from tunegate.run.export import Artifact
from tunegate.run.planning import Plan


@dataclass(frozen=True)
class Validated:
    """An artifact that has passed the serving suites."""

    artifact: Artifact


def validate(run: RunContext, plan: Plan, artifact: Artifact) -> Validated:
    with run.stage("validate"):
        report = judge_files(artifact.exported.files, plan.serving, plan.gate, ask_engine=plan.asks_engine)
        run.enforce({"artifact": report})
        plan.exporter.keep_export(run.stored, artifact.request, artifact.exported)
    return Validated(artifact)
