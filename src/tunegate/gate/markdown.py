"""Writes a report as Markdown. File names, data and model output are escaped, so they cannot act as markup."""

import html
import re

from tunegate.core.findings import Report
from tunegate.core.masking import printable


def as_text(value: str) -> str:
    # An underscore inside a word, as in tensor names, is not markup. A colon before // would make a link.
    markup = r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)"
    line = printable(" ".join(value.split()))  # This also removes NUL, which PostgreSQL cannot store.
    return re.sub(markup, r"\\\g<0>", html.escape(line, quote=False))


def report_markdown(gate: str, report: Report) -> str:
    lines = [f"# {gate}: {report.verdict}", "", f"{report.rules_judged} rules judged."]
    if report.not_applicable:
        lines[-1] += f" These did not apply: {', '.join(report.not_applicable)}."
    if report.findings:
        lines += ["", "| Severity | Rule | Subject | Finding | Remedy |", "|---|---|---|---|---|"]
    for finding in report.findings:
        cells = (finding.severity, finding.rule, finding.subject, finding.message, finding.remedy)
        lines.append(f"| {' | '.join(map(as_text, cells))} |")
    if report.not_checked:
        lines += ["", "Not checked:", "", *(f"- {as_text(item)}" for item in report.not_checked)]
    return "\n".join(lines) + "\n"
