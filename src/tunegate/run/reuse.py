"""Takes a stage's result from an earlier run with the same inputs, once its bytes are seen to be unchanged."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from tunegate.artifact.digest import folder_digest
from tunegate.config.pipeline import Stage
from tunegate.core.progress import note
from tunegate.core.records import publishing
from tunegate.run.state import PipelineRun
from tunegate.store.identity import nothing_to_reuse
from tunegate.store.runs import Run, StageResult, stored_runs

FOLDERS = {"train": "train", "export": "model", "evaluate": "evaluate"}
# An export takes less time to make again than to fetch.
SHARED_STAGES = ("train", "evaluate")


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def keep(run: PipelineRun, stage: Stage, key: str, names: Iterable[str], digest: str | None = None) -> None:
    if stage in run.record.results:
        return
    folder, files = run.stored.folder / FOLDERS[stage], list(names)
    if run.shared and stage in SHARED_STAGES:
        run.shared.push_files(run.stored, [f"{FOLDERS[stage]}/{name}" for name in files])
    digest = digest or folder_digest(folder, files)
    run.record.results[stage] = StageResult(key=key, made_by=run.record.run_id, files=files, digest=digest)
    run.save()


def reuse(run: PipelineRun, stage: Stage, key: str) -> bool:
    """Puts the result where the stage would have, or returns False."""
    if (policy := run.reuse(stage)) == "never":
        return False
    shutil.rmtree(run.stored.folder / FOLDERS[stage], ignore_errors=True)  # of an attempt that Prefect retries
    for earlier in stored_runs(run.record.name):
        result = earlier.record.results.get(stage)
        if result and result.key == key and earlier.folder != run.stored.folder and _take(run, stage, earlier, result):
            run.record.results[stage] = result
            note(f"run {result.made_by} already did this")
            return True
    if policy == "must":
        raise nothing_to_reuse(stage)
    return False


def _take(run: PipelineRun, stage: Stage, earlier: Run, result: StageResult) -> bool:
    source = earlier.folder / FOLDERS[stage]
    if run.shared and stage in SHARED_STAGES:
        run.shared.pull_files(result.made_by, [f"{FOLDERS[stage]}/{name}" for name in result.files], earlier.folder)
    if not source.is_dir():
        return False
    if folder_digest(source, result.files) != result.digest:
        note(f"the result in {source} has changed, and is not used")
        return False
    with publishing(run.stored.folder / FOLDERS[stage]) as staging:
        for name in result.files:
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(source / name, staging / name)  # takes no room, and outlives the earlier run's folder
            except OSError:
                shutil.copyfile(source / name, staging / name)
    return True
