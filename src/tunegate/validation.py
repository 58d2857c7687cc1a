"""The three suites that say whether a model will serve. Plan runs them on a forecast, validate on the export."""

from pathlib import Path

from tunegate.artifact.checkpoint import Checkpoint, read_checkpoint
from tunegate.artifact.files import open_folder
from tunegate.engines.catalog import load_engine
from tunegate.engines.plan import ServingPlan
from tunegate.engines.sharding import working_shards
from tunegate.facts.hygiene import measure_hygiene
from tunegate.facts.integrity import measure_integrity
from tunegate.facts.shards import measure_shards
from tunegate.gate.judge import Gate
from tunegate.gate.report import Alternative, Report


def judge_checkpoint(checkpoint: Checkpoint, plan: ServingPlan, gate: Gate, *, read_values: bool) -> Report:
    files = gate.judge(measure_integrity(checkpoint, plan, read_values=read_values), measure_hygiene(checkpoint, plan))
    shards = gate.judge(measure_shards(checkpoint, plan))
    if shards.errors and not files.errors:
        shards += Report(alternatives=_other_shard_counts(checkpoint, plan, gate))
    return files + shards


def judge_folder(folder: Path, plan: ServingPlan, gate: Gate) -> Report:
    """Reads the folder as the engine does: every weight file that it would take, whatever the index says."""
    files, engine = open_folder(folder), load_engine(plan.engine)
    checkpoint = read_checkpoint(files, [name for name in files.sizes if engine.reads_as_weights(name)])
    return judge_checkpoint(checkpoint, plan, gate, read_values=True)


def _other_shard_counts(checkpoint: Checkpoint, plan: ServingPlan, gate: Gate) -> list[Alternative]:
    counts = working_shards(checkpoint, load_engine(plan.engine), plan.gpus or plan.shards)
    return [
        Alternative(engine=plan.engine, instance=plan.instance, shards=shards)
        for shards in reversed(counts)
        if not gate.judge(measure_shards(checkpoint, plan.model_copy(update={"shards": shards}))).errors
    ]
