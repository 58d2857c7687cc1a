"""The result of a check or an export as Markdown, for the artifacts of the public Prefect tasks."""

from collections.abc import Sequence

from tunegate.core.findings import Report
from tunegate.core.masking import mask
from tunegate.gate.markdown import as_text, report_markdown


def check_markdown(report: Report) -> str:
    blocks = [report_markdown("check_model", report).rstrip()]
    if memory := report.memory:
        sizes = f"{memory.required_gib:.2f} of {memory.available_gib:.2f} GiB"
        blocks.append(f"Estimated memory: {sizes} ({as_text(memory.device)}).")
    if report.launch and not report.errors:
        variables = " ".join(f"{name}={value}" for name, value in report.launch.env.items())
        blocks += [f"Container variables: {as_text(variables)}", f"Command: {as_text(report.launch.command)}"]
    if report.alternatives:
        settings = (option.model_dump(exclude_defaults=True, exclude_none=True) for option in report.alternatives)
        lines = (", ".join(f"{name}={value}" for name, value in option.items()) for option in settings)
        blocks += ["These settings pass:", "\n".join(f"- {as_text(line)}" for line in lines)]
    return "\n\n".join(blocks) + "\n"


def export_markdown(artifact: str, changes: Sequence[str]) -> str:
    listed = "\n".join(f"- {as_text(change)}" for change in changes) or "Nothing had to be changed."
    return f"# export_model: written\n\n{as_text(mask(artifact))}\n\n{listed}\n\nNo rule has judged it yet.\n"
