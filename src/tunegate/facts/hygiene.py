"""File hygiene: what lies in the folder, and whether the engine's libraries read the tokenizer's files as meant."""

import re
from collections import Counter
from collections.abc import Callable, Iterator

import xxhash

from tunegate.artifact import template
from tunegate.artifact.checkpoint import GENERATION_CONFIG, TEMPLATE_JSON, Checkpoint
from tunegate.artifact.files import ModelFiles, file_kind
from tunegate.engines.catalog import Engine, load_engine
from tunegate.engines.plan import ServingPlan
from tunegate.facts.tables import Facts, FileCount, ModelFile, NotChecked, Setting, Table

# Mixed case tells a Hub token from the hf_xxxx of a model card, and AWS's documentation keys end in EXAMPLE.
SECRET = re.compile(
    rb"\bhf_(?=\w*[a-z])(?=\w*[A-Z])[A-Za-z0-9]{34}\b"
    rb"|\b(?:AKIA|ASIA)(?![A-Z0-9]{9}EXAMPLE)[A-Z0-9]{16}\b"
    rb"|-----BEGIN [A-Z ]*PRIVATE KEY-----"
)
MAX_SEARCHED_BYTES = 4 << 20


def measure_hygiene(checkpoint: Checkpoint, plan: ServingPlan) -> Facts:
    engine, files = load_engine(plan.engine), checkpoint.files
    rows = []
    for name, size in files.sizes.items():
        kind = file_kind(name)
        secrets = _count_secrets(files, name) if kind not in ("weights", "vocabulary") else 0
        skipped = kind == "weights" and not engine.reads_as_weights(name)
        rows.append(ModelFile(name, "skipped-weights" if skipped else kind, size, secrets))
    counts = Counter(row.kind for row in rows)
    measured: dict[str, Table] = {
        "files": rows or NotChecked("files (there are none)"),
        "counts": [FileCount(kind, counts[kind]) for kind in ("config", "weights", "vocabulary")],
        "settings": list(_tokenizer_settings(checkpoint, engine)),
    }
    context = {"model": files.label, "engine": engine.name, "loader": engine.loader(checkpoint.config)}
    return Facts("hygiene", measured, context)


def _count_secrets(files: ModelFiles, name: str) -> int:
    return len(SECRET.findall(files.read(name))) if files.sizes[name] <= MAX_SEARCHED_BYTES else 0


def _template_name(source: object, read: Callable[[object], object], unreadable: str) -> str:
    try:
        return f"template {xxhash.xxh3_64_hexdigest(ascii(read(source)).encode())[:8]}" if source else "none"
    except ValueError as error:
        return f"{unreadable} ({error})"


def _tokenizer_settings(checkpoint: Checkpoint, engine: Engine) -> Iterator[Setting]:
    settings = checkpoint.tokenizer_config
    declared_class = str(settings.get("tokenizer_class"))
    known_class = "an unknown class" if declared_class in engine.tokenizer_class_names else declared_class
    yield Setting("tokenizer_class", "tokenizer", declared_class, known_class)
    if isinstance(settings.get("extra_special_tokens"), list):
        yield Setting("extra_special_tokens", "tokenizer", "a list", "a mapping")

    served = settings.get("chat_template") or checkpoint.documents.get(TEMPLATE_JSON, {}).get("chat_template")
    intended = _template_name(checkpoint.chat_template or served, template.as_trained, "not valid Jinja")
    yield Setting("chat_template", "chat_template", intended, _template_name(served, template.as_served, "a crash"))

    # TGI takes generation_config's stop tokens only as a list, and only for its own models. Else the tokenizer's.
    listed = checkpoint.documents.get(GENERATION_CONFIG, {}).get("eos_token_id")
    heard = listed if isinstance(listed, list) and engine.loader(checkpoint.config) == "native" else None
    if heard or checkpoint.eos_token_id is not None:
        meant = checkpoint.stop_token_ids
        stops = [token for token in meant if token in (heard or [checkpoint.eos_token_id])]
        yield Setting("eos_token_id", "stop_tokens", str(meant), str(stops))
