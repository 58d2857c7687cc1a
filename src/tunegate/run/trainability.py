"""Refuses in the plan what would otherwise fail in the trainer, or in the export after it."""

import io
import json
import operator

from tunegate.artifact.adapter import ADAPTER_FILE
from tunegate.artifact.checkpoint import Checkpoint, read_checkpoint
from tunegate.artifact.files import ADAPTER_CONFIG, ModelFiles
from tunegate.artifact.headers import encode_header, read_header
from tunegate.core.errors import ConfigError, StageFailed
from tunegate.engines.catalog import Engine
from tunegate.engines.stored_forms import with_split_experts
from tunegate.export.plan import plan_export
from tunegate.export.source import with_adapter
from tunegate.train.rehearsal import AdapterFit


def require_loadable(base: Checkpoint) -> None:
    """Raise if an engine would take these weights, and transformers would start from random ones in their place."""
    label = base.files.label
    if base.is_in_mistral_format:
        remedy = "Use the model's version for transformers, or make one with tunegate export."
        raise StageFailed.of("model.format", label, "The trainer cannot read Mistral's own format.", remedy)
    if base.layout and with_split_experts(base.layout, base.tensors) is not base.layout:
        message = f"Its experts are stored one by one, and for {base.model_type} the trainer reads only fused ones."
        raise StageFailed.of("model.format", label, message, "Use the model as it was before it was quantized.")


def require_mergeable(base: Checkpoint, fit: AdapterFit, engine: Engine) -> None:
    """Plan the merge of the adapter that training would save, of which the names and shapes are already known."""
    header = encode_header({name: ("F32", shape) for name, shape in fit.shapes.items()})
    contents = {ADAPTER_FILE: header, ADAPTER_CONFIG: json.dumps(fit.config, default=sorted).encode()}
    sizes = {ADAPTER_CONFIG: len(contents[ADAPTER_CONFIG])}
    sizes[ADAPTER_FILE] = read_header(ADAPTER_FILE, io.BytesIO(header)).required_bytes
    files = ModelFiles("the adapter", sizes, lambda name: io.BytesIO(contents[name]), contents={})
    try:
        source = with_adapter(read_checkpoint(files), base, [])
        plan_export(source.checkpoint, engine, source.adapter, compare=operator.is_)
    except StageFailed as error:
        cause = error.report.errors[0]
        message = f"The trained adapter could not be merged. {cause.subject}: {cause.message}"
        raise ConfigError.of("config.invalid", "train.lora", message, "Leave out that option or module.") from None
