"""The export stage's work, on the flow's machine or in a job near the data."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

from tunegate.artifact.checkpoint import read_checkpoint, with_values
from tunegate.artifact.files import ADAPTER_CONFIG, ModelFiles, file_kind, open_folder, with_files_of
from tunegate.artifact.values import save_scans
from tunegate.evaluate.job import EvaluateJob, Evaluation
from tunegate.export.manifest import Manifest
from tunegate.export.plan import SERVED_KINDS, Tuning
from tunegate.export.source import Source, gather, with_adapter
from tunegate.export.targets import Folder
from tunegate.export.weights import WeightOptions
from tunegate.exporting import export_source

EXPORT_FOLDER = "export"
SCANS_FILE = "scans.npz"


class ExportJob(BaseModel):
    engine: str
    tuning: Tuning | None
    evaluation: EvaluateJob | None


class ExportResult(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    manifest: Manifest
    evaluation: Evaluation | None


def export_model(
    source: Source, trained: ModelFiles | None, engine: str, tuning: Tuning | None, folder: Path
) -> Manifest:
    """`trained` is what the trainer saved from `source`: an adapter, or whole weights."""
    base = source.checkpoint
    if trained and ADAPTER_CONFIG in trained.sizes:
        source = with_adapter(read_checkpoint(trained), base, [])
    elif trained:
        # The plan judged the base's settings, so those are served rather than the trainer's rewriting of them.
        served = [name for name in base.files.sizes if file_kind(name) in SERVED_KINDS]
        own = [name for name in trained.sizes if file_kind(name) in SERVED_KINDS]
        source = Source(read_checkpoint(with_files_of(trained, base.files, served, own)))
    options = WeightOptions(unties_head=bool(tuning and tuning.unties_head))
    return export_source(source, engine, Folder(folder), options, tuning)


def export_and_measure(
    job: ExportJob, files: ModelFiles, trained: ModelFiles | None, base: str | None, live: Path | None, output: Path
) -> ExportResult:
    """Takes every measurement that needs the weights, so that the flow's machine judges without reading them."""
    folder = output / EXPORT_FOLDER
    source = Source(read_checkpoint(files)) if trained else gather(files, base)
    manifest = export_model(source, trained, job.engine, job.tuning, folder)
    exported = read_checkpoint(open_folder(folder))
    save_scans(with_values(exported, exported.weight_files).scans or {}, output / SCANS_FILE)
    evaluation = None
    if job.evaluation:
        from tunegate.evaluate.worker import compare

        files.fetch(source.checkpoint.weight_files)
        places = {"base": files.folder, "tuned": folder, "live": live}
        places["adapter"] = trained.folder if trained and job.evaluation.is_quantized else None
        evaluation = compare(job.evaluation.model_copy(update=places), output)
    return ExportResult(manifest=manifest, evaluation=evaluation)
