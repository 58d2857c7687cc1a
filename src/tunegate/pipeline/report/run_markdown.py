"""Renders a run as Markdown: its report, for people who can see only Prefect's UI, and its model card."""

import math
import shlex
from collections.abc import Iterable, Sequence
from pathlib import PurePath

import yaml

from tunegate.core.errors import WAIVED, Finding
from tunegate.core.privacy import mask
from tunegate.engines.catalog import MODEL_FOLDER
from tunegate.engines.families import family_of
from tunegate.engines.plan import ServingPlan
from tunegate.engines.settings.variables import with_hidden_secrets
from tunegate.model.storage.sources import HUB_NAME
from tunegate.pipeline.report import sizing_wording, summary
from tunegate.pipeline.report.finding_formats import as_text
from tunegate.store.runs import LossPoint, RunRecord

BARS = "▁▂▃▄▅▆▇█"
CURVE_BARS = 60
WORSE_ROWS = 5
MAX_CELL_CHARACTERS = 1000
METHODS = {"lora": "LoRA, merged", "qlora": "QLoRA, merged", "full": "all weights"}


def _cell(value: object) -> str:
    text = mask(str(value))
    return as_text(text[:MAX_CELL_CHARACTERS] + " ..." * (len(text) > MAX_CELL_CHARACTERS))


def _markdown_table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    lines = [f"| {' | '.join(map(_cell, row))} |" for row in rows]
    return ["\n".join([f"| {' | '.join(heading)} |", "|---" * len(heading) + "|", *lines])] if lines else []


def _loss_sparkline(losses: Sequence[LossPoint]) -> list[str]:
    if not (finite := [point.loss for point in losses if math.isfinite(point.loss)]):
        return []
    top = max(finite) or 1
    shown = finite[:: 1 + len(finite) // CURVE_BARS]
    bars = "".join(BARS[round((len(BARS) - 1) * max(loss, 0) / top)] for loss in shown)
    return [f"Training loss: {finite[0]:.3g} `{bars}` {losses[-1].loss:.3g} at step {losses[-1].step}"]


def _lineage(record: RunRecord) -> list[tuple[str, object]]:
    settings = record.pipeline
    data = settings.get("data") or {}
    entries = [
        ("Model", settings.get("model")),
        ("Model's commit", record.model_commit),
        ("Data", data.get("train") or data.get("held_out")),
        ("Corrections", data.get("corrections")),
        ("Data's digest", record.data_digest),
        *((f"Commit of {source}", commit) for source, commit in record.data_commits.items()),
        *(("Went on from", f"{old.run_id or old.place}, {old.digest}") for old in record.continued_from),
        ("Judged for", record.serving),
        ("Pipeline file", record.source),
        ("Versions", ", ".join(map(" ".join, record.versions.items()))),
        *((f"Waived {waiver['rule']}", waiver["reason"]) for waiver in settings.get("gate", {}).get("waivers", [])),
        ("Approval", record.approval),
        *(("Published", address) for address in record.published.values()),
    ]
    return [entry for entry in entries if entry[1]]


def _blocks(tables: Sequence[summary.ScoreTable]) -> list[str]:
    return [block for table in tables for block in (f"**{table.title}**", *_markdown_table(table.headings, table.rows))]


def _answers(record: RunRecord) -> list[str]:
    if (card := record.scorecard) and card.worse_rows:
        rows = ((r.prompt, r.reference, r.answers["live"], r.answers["tuned"]) for r in card.worse[:WORSE_ROWS])
        shown = min(len(card.worse), WORSE_ROWS)
        cut = f", of which the worst {shown} are shown" if shown else ", which report.html shows"
        return [
            f"**Rows that got worse: {card.worse_rows:,}{cut * (shown < card.worse_rows)}**",
            *_markdown_table(("Prompt", "Reference", "Live", "New"), rows),
        ]
    pairs = ((pair.prompt, pair.base, pair.tuned) for pair in record.answers)
    return _markdown_table(("Prompt", "Base", "Tuned"), pairs)


def _warnings(record: RunRecord) -> dict[str, list[Finding]]:
    warnings = summary.warnings_of(record)
    waived = [finding for finding in warnings if WAIVED in finding.message]
    return {"Waived": waived, "Warning": [finding for finding in warnings if finding not in waived]}


def approval_markdown(record: RunRecord) -> str:
    """Give a line each to the worst comparison, the waived rules and the warnings, so the decision stays in sight."""
    rules = {kind: ", ".join(dict.fromkeys(f.rule for f in found)) for kind, found in _warnings(record).items()}
    warnings = [f"**{kind}:** {as_text(text)}" for kind, text in rules.items() if text] or ["There are no warnings."]
    return "\n\n".join([*filter(None, [as_text(summary.comparison(record))]), *warnings])


def approval_details(record: RunRecord) -> str:
    """Spell out each waived failure and each warning. Prefect shows a field's description as plain text."""
    lines = [
        mask(f"{kind}: {finding.rule} ({finding.subject}): {finding.message}")
        for kind, found in _warnings(record).items()
        for finding in found
    ]
    return "\n".join([*lines, "The answers, and the fix for each warning, are in this run's report, under Artifacts."])


def run_markdown(record: RunRecord) -> str:
    stages = ((name, seconds, record.reused_from(name) or "") for name, seconds in record.stage_seconds.items())
    gates = [
        (name, gate.verdict, text)
        for name, gate in record.gates.items()
        for text in list(map(str, gate.findings)) or [f"{gate.rules_judged} rules judged"]
    ]
    memory = [(m.device, round(m.required_gib, 2), round(m.available_gib, 2)) for m in [record.report.memory] if m]
    blocks = [
        f"# {as_text(record.name)}: {summary.verdict(record)}",
        *map(as_text, summary.lead_lines(record)),
        *_blocks(summary.score_tables(record.scorecard)),
        *[summary.LEGEND] * bool(record.scorecard),
        *map(as_text, summary.summary_lines(record)),
        *_markdown_table(("Settings that pass",), ([other.as_options()] for other in record.report.alternatives)),
        *_markdown_table(("Stage", "Seconds", "Reused from"), stages),
        *_blocks(summary.trial_tables(record)),
        *_loss_sparkline(record.losses),
        *_markdown_table(("Gate", "Verdict", "Findings"), gates),
        *_markdown_table(("Not checked",), ([item] for item in record.report.not_checked)),
        *_markdown_table(("Estimated memory for each", "GiB needed", "GiB available"), memory),
        *_markdown_table(sizing_wording.PROOF_HEADINGS, sizing_wording.proof_rows(record)),
        *_answers(record),
        *_markdown_table(("Lineage", ""), _lineage(record)),
    ]
    return "\n\n".join(blocks) + "\n"


def _launch(plan: ServingPlan, model: str) -> list[str]:
    family = family_of(plan.engine)
    shown = with_hidden_secrets(plan)
    variables = family.launch_variables(shown, model, chat=False)
    variables = {name: model if value == MODEL_FOLDER else value for name, value in variables.items()}
    lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    text = "\n".join([*lines, shlex.join(family.launch_command(shown, model))])
    # An indented block, unlike a fenced one, cannot be ended by a value.
    block = "\n".join(f"    {line}" for line in mask(text).splitlines())
    return ["## Launch", f"In the image of {plan.engine}:", block]


def model_card(record: RunRecord, plan: ServingPlan, hub_name: str | None = None) -> str:
    """Describe the model that a run made, with no row, answer or local path. `hub_name` is where it is published."""
    record = record.shared()
    settings = record.pipeline
    base = str(settings.get("model"))
    train = settings.get("train") or {}
    is_on_hub = bool(record.model_commit and HUB_NAME.fullmatch(base))
    objective = str(train.get("objective", "sft")).upper()
    method = f"{objective} of {METHODS[train.get('method', 'lora')]}" if record.training_key else "not trained here"
    quantize = (settings.get("export") or {}).get("quantize")
    waived = sorted({finding.rule for finding in record.report.findings if WAIVED in finding.message})
    facts = {
        "Base": base if is_on_hub else PurePath(base).name,
        "Base's commit": record.model_commit,
        "Data's digest": record.data_digest,
        "Method": method,
        "Chosen by a sweep": next((trial.label for trial in record.trials if trial.chosen), None),
        "Went on from": ", ".join(old.run_id or old.digest for old in record.continued_from),
        "Weights": quantize and "FP8, as compressed-tensors",
        "Held-out loss": record.metrics and record.metrics.losses,
        "Judged for": str(plan),
        "Waived rules": ", ".join(waived),
        "Run": record.run_id,
        "Libraries": ", ".join(map(" ".join, record.versions.items())),
    }
    metadata = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["tunegate"]}
    scores = _blocks(summary.score_tables(record.scorecard))
    blocks = [
        f"---\n{yaml.safe_dump(metadata | ({'base_model': base} if is_on_hub else {}))}---",
        f"# {as_text(record.name)}",
        "This model passed tunegate's gates. The licence of its base applies to it.",
        *_markdown_table(("", ""), [fact for fact in facts.items() if fact[1]]),
        *(["## Scores", *scores, summary.LEGEND] if scores else []),
        *_launch(plan, hub_name or MODEL_FOLDER),
    ]
    return "\n\n".join(blocks) + "\n"
