"""Writes an endpoint's traffic to S3 as SageMaker's data capture does, with the rights of the endpoint's role."""

import base64
import json
import uuid
from datetime import UTC, datetime

ID_HEADER = "X-Amzn-SageMaker-Inference-Id"


def _part(config, mode, content_type, content):
    is_json = content_type in config.get("CaptureContentTypeHeader", {}).get("JsonContentTypes", ())
    data, encoding = (content, "JSON") if is_json else (base64.b64encode(content), "BASE64")
    return {"observedContentType": content_type, "mode": mode.upper(), "data": data.decode(), "encoding": encoding}


def write(cloud, endpoint, request, reply):
    """Write one answered InvokeEndpoint. SageMaker gathers them for a minute or so, and captures no response stream."""
    config = cloud.things["endpoint-config"].get(endpoint.config, {}).get("DataCaptureConfig")
    if not config or not config.get("EnableCapture", True) or not config["InitialSamplingPercentage"]:
        return
    payloads = {
        "Input": (request.content_type, request.get_data()),
        "Output": (reply.headers["Content-Type"], reply.content),
    }
    modes = [option["CaptureMode"] for option in config["CaptureOptions"]]
    now = datetime.now(UTC)
    metadata = {"eventId": str(uuid.uuid4()), "inferenceTime": f"{now:%Y-%m-%dT%H:%M:%SZ}"}
    if ID_HEADER in request.headers:
        metadata["inferenceId"] = request.headers[ID_HEADER]
    parts = {f"endpoint{mode}": _part(config, mode, *payloads[mode]) for mode in modes}
    record = {"captureData": parts, "eventMetadata": metadata, "eventVersion": "0"}
    bucket, _, prefix = config["DestinationS3Uri"].removeprefix("s3://").partition("/")
    file = f"{now:%Y/%m/%d/%H/%M-%S}-{now.microsecond // 1000:03}-{uuid.uuid4()}.jsonl"
    key = f"{prefix}/{endpoint.name}/AllTraffic/{file}"
    cloud.role_s3.put_object(Bucket=bucket, Key=key, Body=f"{json.dumps(record)}\n")
