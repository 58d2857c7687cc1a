"""Registers the flow with a Prefect server."""

from pathlib import Path

from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.deployments.runner import RunnerDeployment
from prefect.types.entrypoint import EntrypointType
from prefect.workers.process import ProcessWorker

from tunegate.flows.shorthand import DEPLOYMENT
from tunegate.flows.train_and_serve import train_and_serve

WORK_POOL = "tunegate"


def register(pipeline_file: Path) -> None:
    # Prefect's own command for this makes the server fetch worker metadata from the internet.
    pool = WorkPoolCreate(
        name=WORK_POOL, type="process", base_job_template=ProcessWorker.get_default_base_job_template()
    )
    with get_client(sync_client=True) as client:
        client.create_work_pool(pool, overwrite=True)
    RunnerDeployment.from_flow(
        train_and_serve,
        name=DEPLOYMENT,
        parameters={"config": str(pipeline_file), "overrides": []},
        work_pool_name=WORK_POOL,
        entrypoint_type=EntrypointType.MODULE_PATH,
    ).apply()
