"""Renders a run as one self-contained HTML page."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import jinja2
import yaml

from tunegate.core.privacy import mask
from tunegate.core.records import write_text
from tunegate.core.shipped import CONFIGS
from tunegate.pipeline.report import sizing_wording, summary
from tunegate.store.runs import LossPoint, Run, RunRecord

WIDTH = 600
HEIGHT = 160


def _masked(value: object) -> object:
    """Mask a value. A macro's output is markup, whose values have been masked and escaped already."""
    return value if hasattr(value, "__html__") else mask(str(value))


@cache
def _template() -> jinja2.Template:
    options: dict[str, Any] = {"undefined": jinja2.StrictUndefined, "trim_blocks": True, "lstrip_blocks": True}
    environment = jinja2.Environment(autoescape=True, finalize=_masked, **options)
    return environment.from_string((CONFIGS / "report.html").read_text(encoding="utf-8"))


def _curve(record: RunRecord) -> dict[str, Any] | None:
    both = (record.losses, record.validation_losses)
    trained, validated = ([point for point in losses if math.isfinite(point.loss)] for losses in both)
    if not trained:
        return None
    top = max(point.loss for point in trained + validated) or 1
    last = record.losses[-1]

    def line(points: Sequence[LossPoint]) -> str:
        return " ".join(
            f"{WIDTH * point.step / last.step:.1f},{HEIGHT * (1 - point.loss / top):.1f}" for point in points
        )

    kept = record.kept_step and round(WIDTH * record.kept_step / last.step, 1)
    drawn = {"points": line(trained), "validation": line(validated), "kept": kept}
    return drawn | {"top": top, "last": last, "width": WIDTH, "height": HEIGHT}


def write_report(run: Run) -> None:
    record = run.record
    options = record.sizing.options if record.sizing else []
    page = _template().render(
        record=record,
        report=record.report,
        verdict=summary.verdict(record),
        outcome=summary.outcome(record),
        comparison=summary.comparison(record),
        warnings=summary.warnings_of(record),
        card=record.scorecard,
        tables=summary.score_tables(record.scorecard),
        trials=summary.trial_tables(record),
        trial_legend=summary.TRIAL_LEGEND,
        legend=summary.LEGEND,
        headings=summary.MODEL_HEADINGS,
        charts=summary.charts(record.scorecard, record.run_id),
        curve=_curve(record),
        proof=[sizing_wording.PROOF_HEADINGS, *sizing_wording.proof_rows(record)],
        options=[sizing_wording.HEADINGS, *map(sizing_wording.option_row, options)],
        cost_chart=record.sizing and sizing_wording.cost_chart(record.sizing),
        sizing_legend=record.sizing and sizing_wording.legend(record.sizing),
        longest_seconds=max([*record.stage_seconds.values(), 0.1]),
        waivers=record.pipeline.get("gate", {}).get("waivers", []),
        settings=yaml.safe_dump(record.pipeline, sort_keys=False, allow_unicode=True),
    )
    write_text(run.report, page)
