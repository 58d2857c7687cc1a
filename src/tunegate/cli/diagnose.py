"""The `tunegate diagnose` command."""

from pathlib import Path

from tunegate.api.diagnosis import diagnose_endpoint, diagnose_file
from tunegate.cli.output import Output
from tunegate.core.errors import ConfigError
from tunegate.core.findings import Report


def show_diagnosis(log: Path | None, endpoint: str | None, region: str | None, output: Output) -> None:
    if (log is None) == (endpoint is None):
        raise ConfigError.of(
            "config.invalid", "diagnose", "It needs exactly one log to read.", "Name a file, or --endpoint NAME."
        )
    report = Report(findings=diagnose_file(log) if log else diagnose_endpoint(str(endpoint), region))
    for finding in report.findings:
        output.finding(finding)
    output.finish(report.to_dict(), exit_status=1 if report.errors else 0)
