"""The plan stage: judges what is known beforehand, takes over from dead runs, and sees whether there is work."""

from tunegate.backends.sagemaker.history import History
from tunegate.core.errors import ConfigError, TunegateError
from tunegate.core.progress import note
from tunegate.run.planning import make_plan
from tunegate.run.recovery import recover_here, take_over_on_aws
from tunegate.run.state import PipelineRun
from tunegate.run.up_to_date import is_up_to_date, record_lineage
from tunegate.store.cloud import used_regions
from tunegate.store.releases import Releases


def plan(run: PipelineRun) -> None:
    pipeline = run.pipeline
    with run.stage("plan"):
        if pipeline.serve and pipeline.serve.approval and not run.options.approve:
            remedy = "Keep `tunegate up` running, or pass --set serve.approval=false."
            raise ConfigError.of("config.invalid", "serve.approval", "There is no Prefect UI to answer in.", remedy)
        recover_here(pipeline, run.record.run_id)
        # First, as what a dead run left may be billing however this one's plan goes.
        failure = None
        try:
            take_over_on_aws(run)
        except TunegateError as error:
            failure = error
        run.plan = planned = make_plan(pipeline, run.source, run.examples, run.leased_account)
        note(*planned.summary, *_other_back_end(run))
        if failure:
            run.enforce(planned.reports)  # which knows better why, as with a missing bucket
            raise failure
        # A run with nothing to do needs no quota.
        if all(error.rule.startswith("aws.") for error in planned.report.errors):
            record_lineage(run)
            if is_up_to_date(run):
                return
        run.enforce(planned.reports)


def _other_back_end(run: PipelineRun) -> list[str]:
    pipeline = run.pipeline
    if pipeline.serves_on_sagemaker:
        is_left = bool(Releases.load(pipeline.name).in_state("live"))
    else:
        is_left = bool(
            History.of(run.account).record.in_state("live") if run.is_leased else used_regions(pipeline.name)
        )
    said = "this pipeline may still have an endpoint on its other back end, which stays up: see `tunegate status`"
    return [said] * is_left
