"""`tunegate diagnose`."""

import re
from pathlib import Path

from tunegate.api.diagnosis import diagnose_file
from tunegate.backends.sagemaker.client import Aws
from tunegate.backends.sagemaker.endpoints import describe
from tunegate.backends.sagemaker.logs import NEWEST_STREAMS, endpoint_log
from tunegate.cli.output import Output
from tunegate.cli.places import checked_region
from tunegate.config.loading import find_pipeline_file, read_aws
from tunegate.core.errors import ConfigError
from tunegate.core.findings import Finding, Report
from tunegate.core.masking import mask
from tunegate.core.signatures import diagnose


def _of_endpoint(name: str, region: str | None) -> list[Finding]:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9-]{0,62}", name):
        raise ConfigError.of("config.invalid", name, "That is no endpoint's name.", "Give its name, not its ARN.")
    aws = Aws(checked_region(region) or checked_region(read_aws(find_pipeline_file(None))[1].get("region")))
    # The log outlives the endpoint, as that of a removed candidate does.
    found = describe(aws, name)
    # In a healthy one, the logs of fleets that it has replaced say nothing.
    is_healthy = found and found["EndpointStatus"] == "InService" and not found.get("FailureReason")
    serving = sum(v.get("CurrentInstanceCount", 1) for v in found.get("ProductionVariants", [])) if is_healthy else 0
    log = endpoint_log(aws, name, instances=serving or NEWEST_STREAMS)
    if found is None and not log:
        message = f"There is no such endpoint in {aws.region}, and no log of one."
        raise ConfigError.of("config.invalid", name, message, "Check the name and --region.")
    status, reason = (found or {}).get("EndpointStatus", "deleted"), (found or {}).get("FailureReason", "")
    remedy = f"The log is in CloudWatch, in the group /aws/sagemaker/Endpoints/{name}."
    if not log:
        remedy = "It has no log, so its container has not started. Check InferenceAmiVersion, the image and the role."
    state = Finding(
        rule="diagnose.endpoint",
        severity="error" if status == "Failed" else "info",
        subject=name,
        message=mask(f"The endpoint is {status}. {reason}".strip()),
        remedy=remedy,
    )
    return [*(diagnose(f"{log}\n{reason}", name) if log or reason else []), state]


def show_diagnosis(log: Path | None, endpoint: str | None, region: str | None, output: Output) -> None:
    if (log is None) == (endpoint is None):
        raise ConfigError.of("config.invalid", "diagnose", "It takes one log.", "Name a file, or --endpoint NAME.")
    report = Report(findings=diagnose_file(log) if log else _of_endpoint(str(endpoint), region))
    for finding in report.findings:
        output.finding(finding)
    output.finish(report.to_dict(), exit_status=1 if report.errors else 0)
