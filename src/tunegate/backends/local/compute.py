"""Training, export and evaluation on this machine. An earlier run's result is reused if its bytes are unchanged."""

import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tunegate.backends.compute import Demand, Exported, ExportRequest, JobStage, Trained, TrainingRequest
from tunegate.backends.keys import evaluation_key, export_key
from tunegate.core.errors import ConfigError
from tunegate.core.progress import note
from tunegate.core.records import link_folder, read_record
from tunegate.core.reuse import Key, Reuse, nothing_to_reuse
from tunegate.core.system import gpus, processes
from tunegate.core.system.workers import RESULT_FILE
from tunegate.engines.plan import Hardware
from tunegate.model.checkpoint import read_checkpoint
from tunegate.model.lora.adapter import ADAPTER_FILE
from tunegate.model.storage.digest import combined_digest, file_digests, folder_digest, needed_files
from tunegate.model.storage.files import ADAPTER_CONFIG, ModelFiles, open_folder
from tunegate.model.storage.sources import loadable
from tunegate.stages.evaluate.job import Evaluation, OnBase, evaluate_locally
from tunegate.stages.export.job import export_model, float_folder
from tunegate.stages.export.write.destinations import MANIFEST_FILE
from tunegate.stages.export.write.writer import Manifest
from tunegate.stages.train.job import TrainResult
from tunegate.stages.train.settings import Machine
from tunegate.stages.train.torchrun import train_locally
from tunegate.store.runs import Run, RunStore, StageResult, pipeline_folder

EXPORT = "export"


class LocalCompute:
    """Implements `Compute` with child processes, and keeps their results in the run's folder."""

    def __init__(self, name: str, store: RunStore, *, on_cpu: bool = False) -> None:
        self._name = name
        self._on_cpu = on_cpu
        self._store = store

    def machine(self) -> Machine:
        import torch

        node = Hardware(gpus=0, ram_bytes=gpus.free_ram_bytes())
        if self._on_cpu or not (count := torch.cuda.device_count()):
            return Machine("this machine", node=node)
        if problem := gpus.cuda_problem():
            remedy = "Update the driver, or install this version of torch for an older CUDA, or set train.device: cpu."
            raise ConfigError.of("config.invalid", "train.device", f"The GPUs cannot be used: {problem}.", remedy)
        listed = sorted(gpus.visible_gpus(), key=lambda gpu: gpu.is_busy)
        # The listing does not show the parts into which MIG divides a GPU.
        known = tuple(listed) if len(listed) == count else ()
        first = torch.cuda.get_device_properties(0)
        node = replace(node, gpus=count, gpu=first.name, gpu_memory_bytes=first.total_memory)
        return Machine("this machine", count, torch.cuda.get_device_capability()[0], local_gpus=known, node=node)

    def demands(self, stage: JobStage, *, holder: str | None = None) -> list[Demand]:
        return []

    def _fit(self, run: Run, request: TrainingRequest) -> tuple[TrainResult, Mapping[str, str]]:
        """Return the result, and the digests of its files."""
        slot = request.slot
        folder = stage_folder(run, slot)
        job = request.job
        if digests := reuse_result(self._store, run, slot, request.key, request.reuse):
            result = TrainResult.model_validate_json((folder / RESULT_FILE).read_bytes())
        else:
            _adopt_checkpoints(job.checkpoints, request.key)
            with _floats_of(request.base, run) as base:
                earlier = request.earlier_adapter and _on_disk(request.earlier_adapter)
                places = {"model": base, "earlier_adapter": earlier}
                result = train_locally(job.model_copy(update=places), request.hardware, folder, request.devices)
            names = sorted(path.relative_to(folder).as_posix() for path in (folder / job.saved_folder).rglob("*"))
            digests = file_digests(folder, [RESULT_FILE, *names])
            # The result is kept before the gate judges it, so that adding a waiver does not retrain.
            keep_result(self._store, run, slot, request.key, list(digests), combined_digest(digests))
        if not result.is_paused:
            self.drop_checkpoints(request)
        return result, digests

    def fit(self, run: Run, request: TrainingRequest) -> TrainResult:
        return self._fit(run, request)[0]

    def start_early(self, run: Run, request: TrainingRequest) -> bool:
        return False  # Each training takes the whole machine.

    def side_by_side(self) -> AbstractContextManager[None]:
        return nullcontext()

    def drop_checkpoints(self, request: TrainingRequest) -> None:
        shutil.rmtree(request.job.checkpoints, ignore_errors=True)

    def train(self, run: Run, request: TrainingRequest) -> Trained:
        result, digests = self._fit(run, request)
        # Every digest of the weights is made from those of the files, so the weights are read only once.
        weights = {name.partition("/")[2]: digest for name, digest in digests.items() if name != RESULT_FILE}
        files = open_folder(stage_folder(run, request.slot) / request.job.saved_folder)
        content = combined_digest({name: weights[name] for name in needed_files(files)})
        return Trained(result, replace(files, digest=content), combined_digest(weights), request.key.current)

    def export(self, run: Run, request: ExportRequest) -> Exported:
        folder = run.artifact
        if digests := reuse_result(self._store, run, "export", export_key(request), request.reuse_export):
            manifest = read_record(folder / MANIFEST_FILE, Manifest)
        else:
            trained = request.trained.files if request.trained else None
            manifest = export_model(request.source, trained, request.engine, request.tuning, folder, request.quantize)
            digests = file_digests(folder)
        return Exported(str(folder), open_folder(folder), combined_digest(digests), manifest.changes)

    def keep_export(self, run: Run, request: ExportRequest, exported: Exported) -> None:
        keep_result(self._store, run, "export", export_key(request), sorted(exported.files.sizes), exported.digest)

    def evaluate(self, run: Run, request: ExportRequest, exported: Exported) -> Evaluation | None:
        if not (job := request.evaluation):
            return None
        folder = stage_folder(run, "evaluate")
        key = evaluation_key(request, job, exported.digest)
        if reuse_result(self._store, run, "evaluate", key, request.reuse_evaluation):
            return Evaluation.model_validate_json((folder / RESULT_FILE).read_bytes())
        live = request.live if job.loads("live") else None
        if live:
            live.fetch(read_checkpoint(live).weight_files)
        places: dict[str, object] = {"tuned": exported.files.folder, "live": live and live.folder}
        if live and request.live_adapter:
            places["on_base"] = {"live": OnBase(adapter=request.live_adapter, settings=live.folder)}
        if job.is_quantized and request.trained:
            places["adapter"] = _on_disk(request.trained.files)
        saved = places["saved_answers"] = pipeline_folder(self._name) / "unfinished-answers" / key.current
        for stale in (
            other for other in saved.parent.glob("*") if other != saved or request.reuse_evaluation == "never"
        ):
            shutil.rmtree(stale)
        devices = gpus.generation_devices(exported.files.folder, on_cpu=self._on_cpu)
        with ExitStack() as stack:
            if job.loads("base"):
                base = loadable(request.inputs.get("base") or request.inputs["model"])
                places["base"] = stack.enter_context(_floats_of(base, run)).absolute()
            evaluation = evaluate_locally(job.model_copy(update=places), folder, devices)
        keep_result(self._store, run, "evaluate", key, [RESULT_FILE], folder_digest(folder, [RESULT_FILE]))
        shutil.rmtree(saved.parent, ignore_errors=True)
        return evaluation

    def stop_jobs(self) -> None:
        if stopped := processes.stop_orphans(pipeline_folder(self._name) / "runs", spares_endpoints=True):
            note(f"stopped {stopped} processes that a killed run had left")

    def remove_outputs(self, old: Run, kept: Sequence[Run]) -> bool:
        return not old.record.jobs


@contextmanager
def _floats_of(files: ModelFiles, run: Run) -> Iterator[Path]:
    """Provide the model as floats. A copy lies beside the run's other files, as the temporary folder may be small."""
    with TemporaryDirectory(prefix=".floats-", dir=run.folder) as scratch:
        yield float_folder(files, Path(scratch))


def _adopt_checkpoints(folder: Path, key: Key) -> None:
    """Take over the checkpoints of a training run that an earlier release of tunegate did not finish."""
    for earlier in map(folder.with_name, key.earlier):
        if earlier.is_dir() and not folder.exists():
            earlier.rename(folder)


def _on_disk(adapter: ModelFiles) -> Path:
    copy = loadable(adapter)
    copy.fetch([ADAPTER_CONFIG, ADAPTER_FILE])
    return copy.folder


def stage_folder(run: Run, slot: str) -> Path:
    return run.artifact if slot == EXPORT else run.folder / slot


def keep_result(store: RunStore, run: Run, slot: str, key: Key, files: list[str], digest: str) -> None:
    """Record these files of a stage's or a trial's folder for later runs. A reused result is already recorded."""
    if slot in run.record.results:
        return
    folder = stage_folder(run, slot).relative_to(run.folder).as_posix()
    if slot != EXPORT:  # An export takes less time to make again than to fetch.
        store.keep_files(run, [f"{folder}/{name}" for name in files])
    own = run.record.run_id
    run.record.results[slot] = StageResult(key=key.current, made_by=own, files=files, digest=digest, folder=folder)
    store.save(run)


def reuse_result(store: RunStore, run: Run, slot: str, key: Key, policy: Reuse) -> Mapping[str, str] | None:
    """Put an earlier result into the slot's folder and return its files' digests, or None if there is none.

    A trial and an ordinary training with its options have one key, so each may take the other's result.
    """
    # Prefect may be retrying an attempt that left a result, or only some files.
    if (own := run.record.results.get(slot)) and own.key == key.current:
        return file_digests(stage_folder(run, slot), own.files)
    shutil.rmtree(stage_folder(run, slot), ignore_errors=True)
    if policy == "never":
        return None
    found = [
        (earlier, held_in, result)
        for earlier in store.runs(mentioning=key.accepted)
        for held_in, result in earlier.record.results.items()
        if result.key in key.accepted
    ]
    if policy == "may":  # A repeated training that was blocked must not take the place of the one that passed.
        users = defaultdict(list)
        for earlier, _, result in found:
            users[result.made_by].append(earlier.record)
        found.sort(key=lambda each: each[0].folder != run.folder and run.record.shuns(users[each[2].made_by]))
    for earlier, held_in, result in found:
        source = _fetched(store, earlier, held_in, result)
        if not source.is_dir():
            continue
        digests = file_digests(source, result.files)
        if combined_digest(digests) != result.digest:
            note(f"the result in {source} has changed, and is not used")
            continue
        link_folder(source, stage_folder(run, slot), result.files)
        run.record.results[slot] = result.model_copy(update={"key": key.current, "folder": result.folder or held_in})
        store.save(run)
        if earlier.folder != run.folder:
            note(f"run {result.made_by} already did this")
        return digests
    if policy == "must":
        raise nothing_to_reuse("train")
    return None


def _fetched(store: RunStore, earlier: Run, slot: str, result: StageResult) -> Path:
    """Return the folder that holds an earlier run's result on this machine, if any does."""
    own = stage_folder(earlier, slot)
    if slot == EXPORT or all((own / name).exists() for name in result.files):
        return own
    stored_as = result.folder or slot
    store.fetch_files(result.made_by, [f"{stored_as}/{name}" for name in result.files], earlier)
    return earlier.folder / stored_as
