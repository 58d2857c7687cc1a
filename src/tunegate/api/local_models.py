"""Runs the models that `compare` finds as files. Those with one base are answered by one loaded copy of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from tunegate.core.system.gpus import generation_devices
from tunegate.core.system.home import home, private_folder
from tunegate.engines.catalog import DEFAULT_ENGINE, load_engine
from tunegate.model.lora.adapter import ADAPTER_FILE
from tunegate.model.storage.files import ADAPTER_CONFIG
from tunegate.model.storage.sources import open_source
from tunegate.stages.data.rows import Row
from tunegate.stages.evaluate import job
from tunegate.stages.export.job import export_source, float_folder, has_float_form
from tunegate.stages.export.plan import Source, gather, plan_export
from tunegate.stages.export.weight_plan import WeightOptions
from tunegate.stages.export.write.destinations import Folder

AS_FLOATS = WeightOptions(dequantizes=True)


class Answered(NamedTuple):
    results: job.Results
    loss: float | None


def _whole_folder(source: Source, scratch: Path) -> Path:
    files = source.checkpoint.files
    if files.local_folder and not (source.adapter or source.changes) and has_float_form(source.checkpoint):
        return float_folder(files, scratch).absolute()
    export_source(source, DEFAULT_ENGINE, Folder(scratch / "model"), AS_FLOATS)
    return scratch / "model"


def _unmerged(source: Source, folder: Path) -> job.OnBase:
    """Write the adapter beside the small files of its export. Planning that export refuses a damaged adapter."""
    assert source.adapter is not None
    plan = plan_export(source.checkpoint, load_engine(DEFAULT_ENGINE), source.adapter, AS_FLOATS)
    own = source.adapter.own.files
    for name, content in plan.small_files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content())
    (folder / "adapter").mkdir()
    for name in (ADAPTER_CONFIG, ADAPTER_FILE):
        (folder / "adapter" / name).write_bytes(own.read(name))
    return job.OnBase(adapter=folder / "adapter", settings=folder)


def _run(base: Source, models: dict[str, Source], rows: Sequence[Row], tokens: int) -> dict[str, job.Results]:
    # The temporary folder of the system may be too small for a model.
    with TemporaryDirectory(prefix="compare-", dir=private_folder("cache")) as name:
        scratch = Path(name)
        unmerged = {n: _unmerged(each, scratch / n) for n, each in models.items() if each.adapter and each is not base}
        folder = _whole_folder(base, scratch)
        on_base = dict.fromkeys(models, job.OnBase(settings=folder)) | unmerged
        request = job.EvaluateJob(base=folder, on_base=on_base, rows=list(rows), max_length=None, answer_tokens=tokens)
        log = home() / "logs" / "compare.log"
        return job.answer_locally(request, scratch / "job", generation_devices(folder), log).results


def _shared_base(source: Source) -> Path | str | None:
    """Name the weights that the model is, or is a plain adapter on. Any other model is loaded alone."""
    files = source.checkpoint.files
    if source.changes or (source.adapter and not source.adapter.is_plain):
        return None
    return files.commit or (files.local_folder.resolve() if files.local_folder else files.label)


@dataclass
class LocalModels:
    _sources: dict[str, Source] = field(default_factory=dict)
    _results: dict[str, job.Results] = field(default_factory=dict)

    def add(self, source: Source) -> str:
        name = f"model-{len(self._sources)}"
        self._sources[name] = source
        return name

    def answer(self, name: str, rows: Sequence[Row], answer_tokens: int) -> Answered:
        """Every call must have the same rows, as the first model of a base has all the others answer too."""
        source = self._sources[name]
        alike = {n: each for n, each in self._sources.items() if _shared_base(each) == _shared_base(source)}
        if _shared_base(source) and name == next(iter(alike)):
            files = source.checkpoint.files
            base = gather(open_source(files.label, files.commit)) if source.adapter else source
            self._results |= _run(base, alike, rows, answer_tokens)
        if name not in self._results:
            self._results |= _run(source, {name: source}, rows, answer_tokens)
        results = self._results[name]
        loss = job.mean_loss(own := [results[job.row_key(row)] for row in rows], own)
        return Answered(results, loss if any(each.tokens for each in own) else None)
