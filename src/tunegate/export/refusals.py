"""Weights that no export can mend: lost, damaged, or at odds with their config."""

from collections.abc import Mapping, Sequence

from tunegate.artifact.adapter import Adapter
from tunegate.artifact.checkpoint import CONFIG, Checkpoint
from tunegate.artifact.layout import Layout
from tunegate.core.errors import StageFailed
from tunegate.engines import tensors as comparison
from tunegate.engines.tensors import ExtraTensor


def some(names: list[str]) -> str:
    return names[0] + f" and {len(names) - 1:,} more" * (len(names) > 1)


def require_whole_files(source: Checkpoint) -> None:
    for name in source.weight_files:
        header, size = source.all_headers.get(name), source.files.sizes.get(name)
        if header is None or size != header.required_bytes:
            cause = f"it has {size} bytes, not {header.required_bytes}" if header else source.failures.get(name)
            message = f"This file cannot be used: {cause or 'the index names it, but it is not there'}."
            raise StageFailed.of("export.lost-weights", name, message, "Download or save the model again.")
    if twice := [name for name, copies in source.tensors.items() if len(copies) > 1]:
        message = f"This is stored in {' and '.join(copy.file for copy in source.tensors[twice[0]])}."
        raise StageFailed.of("export.source", some(twice), message, "Move the stale set of weights out of the folder.")
    if not source.tensors:
        message = "There are no weights: no safetensors, no pytorch_model.bin and no FSDP checkpoint."
        raise StageFailed.of("export.source", source.files.label, message, "Run tunegate check to see what is there.")


def packed_for_good(source: Checkpoint, adapter: Adapter | None) -> StageFailed:
    message = f"These weights are packed by {source.packing.stored}, and can only be copied as they are."
    named = source.config.get("_name_or_path")
    example = f", perhaps {named}" if isinstance(named, str) and named not in ("", source.files.label) else ""
    remedy = f"Name the float model that it was made from with --base{example}." if adapter else "Leave --dtype out."
    return StageFailed.of("export.quantized", source.files.label, message, remedy)


def require_fit(matches: Mapping[str, comparison.Match], layout: Layout, extras: Sequence[ExtraTensor]) -> None:
    shapes = comparison.shape_rows(matches, layout)
    if wrong := [row for row in shapes if row.difference != "none" or row.dtype != row.expected_dtype]:
        first, subject = wrong[0], some([row.tensor for row in wrong])
        implied = f"{first.expected_dtype} {first.expected_shape}"
        message = f"It is {first.dtype} {first.actual_shape}, and {CONFIG} implies {implied}."
        if first.difference == "ungathered":
            remedy = "The other ranks' pieces are lost. Export the sharded checkpoint, or gather and save again."
            raise StageFailed.of("export.lost-weights", subject, f"{message} It is one rank's slice.", remedy)
        raise StageFailed.of("export.source", subject, message, f"Use the {CONFIG} that was saved with these weights.")
    if missing := [name for name, match in matches.items() if not match.copies]:
        message = f"{CONFIG} calls for this, and it is not stored."
        raise StageFailed.of("export.lost-weights", some(missing), message, "Save the whole model again.")
    if lora := [extra.tensor for extra in extras if extra.kind == "lora"]:
        message = "These LoRA matrices lie among the weights, with no adapter_config.json to give their scale."
        raise StageFailed.of(
            "export.adapter", some(lora), message, "Save the adapter with save_pretrained, and export that."
        )
    if beyond := [extra.tensor for extra in extras if extra.kind == "layer"]:
        message = f"This belongs to a layer that {CONFIG} does not count."
        raise StageFailed.of("export.source", some(beyond), message, "Correct the number of layers.")
