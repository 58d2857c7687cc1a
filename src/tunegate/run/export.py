"""The export stage."""

from dataclasses import asdict

from tunegate.artifact.local_copy import download
from tunegate.artifact.s3 import open_s3
from tunegate.backends.sagemaker import stages as aws_stages
from tunegate.core.progress import note
from tunegate.core.records import publishing, read_record
from tunegate.export.job import export_model
from tunegate.export.manifest import MANIFEST_FILE, Manifest
from tunegate.run.evaluate import evaluation_job
from tunegate.run.reuse import reuse
from tunegate.run.state import PipelineRun
from tunegate.store.identity import identity


def export_key(run: PipelineRun) -> str:
    tuning = run.plan.tuning and asdict(run.plan.tuning)
    return identity(run.model_key, run.record.weights, run.plan.serving.engine, tuning)


def export(run: PipelineRun) -> None:
    plan, folder = run.plan, run.stored.artifact
    artifact = str(folder)
    with run.stage("export"):
        if plan.needs.export_instance:
            inputs = (run.trained, evaluation_job(run), run.rival.files)
            # The job evaluates too, so starting from either repeats it.
            run.remote_export = done = aws_stages.export(run.account, plan, run.stored, *inputs, run.reuse("evaluate"))
            manifest = done.result.manifest
            if run.pipeline.serve and not run.pipeline.serves_on_sagemaker:
                files = open_s3(done.prefix, read_values=False)
                with publishing(folder) as staging:
                    download(files, files.sizes, staging)
            else:
                artifact = done.prefix
        elif reuse(run, "export", export_key(run)):
            manifest = read_record(folder / MANIFEST_FILE, Manifest)
        else:
            manifest = export_model(plan.source, run.trained, plan.serving.engine, plan.tuning, folder)
        run.record.export_changes, run.record.artifact = manifest.changes, artifact
        note(*manifest.changes)
