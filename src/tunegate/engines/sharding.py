"""Which of a model's dimensions an engine splits over its shards, and so which shard counts can work."""

from tunegate.artifact.checkpoint import Checkpoint
from tunegate.config.pipeline import Serve
from tunegate.engines.catalog import Engine, instance_gpus, load_engine
from tunegate.engines.plan import ServingPlan

# The most GPUs in one SageMaker instance.
MOST_SHARDS = 8


def split_sizes(checkpoint: Checkpoint, engine: Engine) -> dict[str, int]:
    layout = checkpoint.layout
    if layout is None:
        return {}
    sizes = {
        "num_attention_heads": layout.attention_heads,
        "num_key_value_heads": None if checkpoint.model_type in engine.copied_kv_head_types else layout.kv_heads,
        "intermediate_size": layout.intermediate_size,
    }
    return {dimension: size for dimension, size in sizes.items() if size}


def can_shard(checkpoint: Checkpoint, engine: Engine) -> bool:
    has_parallel_code = engine.loader(checkpoint.config) in ("native", "transformers")
    return has_parallel_code and checkpoint.model_type not in engine.unshardable_types


def working_shards(checkpoint: Checkpoint, engine: Engine, gpus: int | None) -> list[int]:
    most = (gpus or MOST_SHARDS) if can_shard(checkpoint, engine) else 1
    sizes = split_sizes(checkpoint, engine).values()
    return [shards for shards in range(1, most + 1) if all(size % shards == 0 for size in sizes)]


def resolve_plan(serve: Serve, checkpoint: Checkpoint) -> ServingPlan:
    """`shards: auto` takes as many of the instance's GPUs as the model divides over, or one with no instance."""
    engine = load_engine(serve.engine)
    gpus = instance_gpus()[serve.instance] if serve.instance else None
    return ServingPlan(
        backend=serve.backend,
        engine=engine.name,
        instance=serve.instance,
        gpus=gpus,
        shards=max(working_shards(checkpoint, engine, gpus or 1)) if serve.shards == "auto" else serve.shards,
        dtype="bfloat16" if checkpoint.model_type in engine.bfloat16_types else "float16",
    )
