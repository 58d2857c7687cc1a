"""The validate stage, which judges the export anew in every run."""

from dataclasses import replace

from tunegate.artifact.digest import folder_digest
from tunegate.artifact.files import open_folder
from tunegate.artifact.s3 import open_s3
from tunegate.gate.validation import judge_files
from tunegate.run.export import export_key
from tunegate.run.reuse import files_in, keep
from tunegate.run.state import PipelineRun


def validate(run: PipelineRun) -> None:
    folder, remote = run.stored.artifact, run.remote_export
    with run.stage("validate"):
        if remote and run.record.artifact == remote.prefix:
            files = replace(open_s3(remote.prefix, read_values=False), scans=remote.scans)
            run.artifact_digest = str(files.digest)
        else:
            run.artifact_digest, files = folder_digest(folder), open_folder(folder)
        run.enforce({"artifact": judge_files(files, run.plan.serving, run.plan.gate)})
        if not remote:
            keep(run, "export", export_key(run), files_in(folder), run.artifact_digest)
