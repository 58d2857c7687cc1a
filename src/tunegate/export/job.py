"""The export stage's work, on the flow's machine or in a job near the data."""

from pathlib import Path

from tunegate.artifact.checkpoint import read_checkpoint
from tunegate.artifact.files import ADAPTER_CONFIG, ModelFiles, file_kind, with_files_of
from tunegate.artifact.packing import FLOAT
from tunegate.core.masking import mask
from tunegate.engines.catalog import load_engine
from tunegate.export.manifest import Manifest
from tunegate.export.plan import SERVED_KINDS, Tuning, plan_export
from tunegate.export.source import Source, with_adapter
from tunegate.export.targets import Folder, Target
from tunegate.export.weights import WeightOptions
from tunegate.export.writer import Progress, write_plan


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


def export_source(
    source: Source,
    engine: str,
    target: Target,
    options: WeightOptions | None = None,
    tuning: Tuning | None = None,
    progress: Progress | None = None,
) -> Manifest:
    """The command and the flow's stage share this."""
    options, files = options or WeightOptions(), source.checkpoint.files
    plan = plan_export(source.checkpoint, load_engine(engine), source.adapter, options, tuning)
    onto = options.merge_onto if source.checkpoint.packing.stored == FLOAT else "dequantized"
    manifest = Manifest(
        engine=engine,
        hub_model=files.commit and f"{files.label}@{files.commit}",
        merged_onto=onto if source.adapter else None,
        changes=[mask(change).encode(errors="replace").decode() for change in (*source.changes, *plan.changes)],
    )
    return write_plan(plan, manifest, target, progress)
