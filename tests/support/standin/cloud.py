"""The server that boto3 and the SDK talk to. It allows each caller only what the stack's policy does."""

import io
import json
import logging
import os
import re
import struct
import threading
import time
import traceback
import zlib
from collections import defaultdict, deque
from urllib.parse import parse_qs

import boto3
import httpx
from moto.core.base_backend import BackendDict
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug import Request, Response
from werkzeug.serving import make_server

from support.standin import capture, components, policy, shapes
from support.standin.policy import BUCKET, REGION
from support.standin.sagemaker import STEMS, SageMaker, arn
from support.standin.shapes import Refusal

OWN_SERVICES = {"sagemaker": "sagemaker", "servicequotas": "service-quotas", "pricing": "pricing"}
AUTOSCALING = "application-autoscaling.amazonaws.com"
MOTO = DomainDispatcherApplication(create_backend_app)
logging.getLogger("werkzeug").setLevel(logging.ERROR)


def _s3_action(request):
    has_key = "/" in request.path.strip("/")
    if not has_key:
        return (
            {"GET": "ListBucket", "HEAD": "ListBucket"}.get(request.method, "CreateBucket")
            if request.path != "/"
            else "ListAllMyBuckets"
        )
    if request.method == "DELETE":
        return "AbortMultipartUpload" if "uploadId" in request.args else "DeleteObject"
    return "GetObject" if request.method in ("GET", "HEAD") else "PutObject"


def _payload_part(content):
    """Frame bytes as a message of AWS's event streams."""
    fields = {b":message-type": b"event", b":event-type": b"PayloadPart"}
    headers = b"".join(bytes([len(k)]) + k + struct.pack(">BH", 7, len(v)) + v for k, v in fields.items())
    prelude = struct.pack(">II", 16 + len(headers) + len(content), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + content
    return message + struct.pack(">I", zlib.crc32(message))


class Cloud(SageMaker):
    def __init__(self, folder):
        super().__init__()
        BackendDict.reset()
        self.folder = folder
        self.lock = threading.RLock()
        self.calls, self.mistakes = [], []
        self.faults = defaultdict(deque)
        """For "job", "Creating", "Updating" or an action, what its next occurrences suffer. None is nothing."""
        self.denied = set()
        self.server = make_server("127.0.0.1", 0, self.answer, threaded=True)
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        self.s3, self.role_s3, self.logs = self.client("s3"), self.client("s3", "role"), self.client("logs", "role")
        for bucket in (BUCKET, "sources"):
            self.s3.create_bucket(Bucket=bucket)
        role = policy.RESOURCES["ExecutionRole"]
        trust = json.dumps(role["AssumeRolePolicyDocument"])
        self.client("iam").create_role(RoleName=role["RoleName"], AssumeRolePolicyDocument=trust)
        self.streams = set()

    def environment(self, caller="worker"):
        return {
            **{"AWS_ACCESS_KEY_ID": caller, "AWS_SECRET_ACCESS_KEY": "testing", "AWS_DEFAULT_REGION": REGION},
            **{"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull},
            **{"AWS_ENDPOINT_URL": self.url, "AWS_EC2_METADATA_DISABLED": "true", "AWS_MAX_ATTEMPTS": "2"},
        }

    def client(self, service, caller="admin", region=REGION):
        return boto3.client(
            service, region, endpoint_url=self.url, aws_access_key_id=caller, aws_secret_access_key="testing"
        )

    def close(self):
        for job in self.things["training-job"].values():
            job.stopping.set()
            job.thread.join()
        for endpoint in [*self.things["inference-component"].values(), *self.things["endpoint"].values()]:
            endpoint.thread.join(5)
            endpoint.stop()
        self.server.shutdown()

    def take_fault(self, place):
        return self.faults[place].popleft() if self.faults[place] else None

    def requests(self, action):
        return [body for called, body in self.calls if called == action]

    def keys(self, uri, s3=None):
        bucket, _, prefix = uri.removeprefix("s3://").partition("/")
        pages = (s3 or self.role_s3).get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        return {
            item["Key"][len(prefix) :].lstrip("/"): (bucket, item["Key"])
            for page in pages
            for item in page.get("Contents", [])
        }

    def download(self, uri, folder, may_be_empty=False):
        keys = self.keys(uri)
        assert keys or may_be_empty, f"No S3 objects found under {uri}"
        for name, (bucket, key) in keys.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self.role_s3.get_object(Bucket=bucket, Key=key)["Body"].read())

    def upload(self, folder, uri, s3=None):
        bucket, _, prefix = uri.removeprefix("s3://").partition("/")
        for path in filter(os.path.isfile, folder.rglob("*")):
            (s3 or self.role_s3).put_object(
                Bucket=bucket, Key=f"{prefix}{path.relative_to(folder)}", Body=path.read_bytes()
            )

    def log(self, group, stream, lines):
        if events := [{"timestamp": int(time.time() * 1000), "message": line} for line in lines if line]:
            if group not in self.streams:
                self.logs.create_log_group(logGroupName=group)
            if (group, stream) not in self.streams:
                self.logs.create_log_stream(logGroupName=group, logStreamName=stream)
            self.streams |= {group, (group, stream)}
            self.logs.put_log_events(logGroupName=group, logStreamName=stream, logEvents=events)

    def ringing(self, alarms):
        return alarms and self.take_fault("alarm") and ", ".join(alarms)

    def answer(self, environ, start_response):
        request = Request(environ)
        content = request.get_data()
        environ |= {"wsgi.input": io.BytesIO(content), "CONTENT_LENGTH": str(len(content))}
        caller, service = re.search(r"Credential=(\w+)/\d+/[\w-]+/([\w-]+)/", request.headers["Authorization"]).groups()
        operation, body, resource, keys = self._identify(service, request, content)
        action = f"{'cloudwatch' if service == 'monitoring' else service}:{operation}"
        try:
            fault = self._admit(caller, action, body, resource, keys)
            if operation == "RegisterScalableTarget":
                self._try_scaling_permissions(body["ScalableDimension"])
            if body.get("ScalableDimension") == components.DIMENSION:
                return Response(json.dumps(components.scale(self, operation, body)))(environ, start_response)
            if operation == "DeregisterScalableTarget" and body["ResourceId"] not in self.scaled():
                raise Refusal("No scalable target registered.", "ObjectNotFoundException")  # moto has another code
            if operation == "DeregisterScalableTarget":
                self.forget_policies(body["ResourceId"])
            if service not in OWN_SERVICES:
                return MOTO(environ, start_response)
            if operation == "InvokeEndpoint":
                response = self._invoke(body["EndpointName"], request, content, fault)
            else:
                shapes.check(shapes.service(OWN_SERVICES[service]).operation_model(operation).input_shape, body)
                with self.lock:
                    response = Response(json.dumps(self.operate(operation, body)))
            if fault == "answer lost":
                raise Refusal("It is not known whether this arrived.", "InternalFailure", 500)
        except Refusal as refusal:
            said = json.dumps({"__type": refusal.code, "Message": str(refusal), **refusal.fields})
            if service in ("s3", "iam", "sts"):
                said = f"<Error><Code>{refusal.code}</Code><Message>{refusal}</Message></Error>"
                said = said if service == "s3" else f"<ErrorResponse>{said}</ErrorResponse>"
            response = Response(said, refusal.status, {"x-amzn-ErrorType": refusal.code})
        except Exception:
            self.mistakes.append(traceback.format_exc())
            response = Response("{}", 400)
        return response(environ, start_response)

    def _try_scaling_permissions(self, dimension):
        """Test the caller as Application Auto Scaling does, with calls that name no resource, and so no tagged one."""
        is_component = dimension == components.DIMENSION
        resize = "UpdateInferenceComponentRuntimeConfig" if is_component else "UpdateEndpointWeightsAndCapacities"
        tried = {f"sagemaker:{resize}": arn("inference-component" if is_component else "endpoint", "")}
        for operation in ("PutMetricAlarm", "DescribeAlarms", "DeleteAlarms"):
            tried[f"cloudwatch:{operation}"] = f"arn:aws:cloudwatch:{REGION}:{policy.ACCOUNT}:alarm:"
        if lacking := [name for name, on in tried.items() if not policy.allows("worker", name, on, via=AUTOSCALING)]:
            raise Refusal(f"User is missing the following permissions: {', '.join(lacking)}")

    def _identify(self, service, request, content):
        """The operation, its request, its resource where that is checked, and its condition keys."""
        if service == "s3":
            return _s3_action(request), request.headers, f"arn:aws:s3:::{request.path.strip('/')}", ()
        if invoked := re.fullmatch(r"/endpoints/(.*)/invocations(-response-stream)?", request.path):
            operation = "InvokeEndpoint"
            body = {"EndpointName": invoked[1], "Body": json.loads(content)}
        elif target := request.headers.get("X-Amz-Target"):
            operation = target.rpartition(".")[2]
            body = json.loads(content)
        else:
            return parse_qs(content.decode("latin-1")).get("Action", [request.path.rpartition("/")[2]])[0], {}, None, ()
        named = [arn(kind, body[f"{stem}Name"]) for kind, stem in STEMS.items() if f"{stem}Name" in body]
        keys = [f"aws:RequestTag/{tag['Key']}" for tag in body.get("Tags", [])]
        keys += [f"aws:ResourceTag/{tag['Key']}" for tag in self.tags.get(named[0] if named else None, [])]
        return operation, body, named[0] if named else None, keys

    def _admit(self, caller, action, body, resource, keys):
        if caller == "admin":
            return None
        is_allowed = policy.allows(caller, action, resource, keys)
        if not is_allowed:
            self.mistakes.append(f"the {caller}'s policy does not allow {action} on {resource}")
        if not is_allowed or (caller == "worker" and action in self.denied):
            raise Refusal(f"The caller is not authorized to perform: {action}", "AccessDeniedException", 403)
        if caller == "role":
            return None
        self.calls.append((action, body))
        if (fault := self.take_fault(action)) == "throttled":
            raise Refusal("Rate exceeded", "ThrottlingException")
        return fault

    def _invoke(self, name, request, content, fault):
        container = getattr(self.things["endpoint"].get(name), "container", None)
        if named := request.headers.get("X-Amzn-SageMaker-Inference-Component"):
            component = self.things["inference-component"].get(named)
            if container := component and component.container:
                component.require_copy()
        if container is None:
            raise Refusal(f"Endpoint {name} of account {policy.ACCOUNT} not found.", "ValidationError")
        if fault == "timeout":
            message = "Your invocation timed out while waiting for a response from container primary."
            raise Refusal(f'Received server error (0) from primary with message "{message}"', "ModelError", 424)
        if inference_id := request.headers.get(capture.ID_HEADER):
            shapes.check(shapes.service("sagemaker-runtime").shape_for("InferenceId"), inference_id)
        headers = {"Content-Type": request.content_type}
        reply = httpx.post(
            f"{container.url}/invocations", content=content, headers=headers, timeout=60, trust_env=False
        )
        if reply.status_code != 200:
            original = {"OriginalStatusCode": reply.status_code, "OriginalMessage": reply.text}
            raise Refusal(f"Received client error ({reply.status_code}) from primary.", "ModelError", 424, **original)
        if request.path.endswith("-stream"):  # SageMaker's parts do not end where the engine's lines do.
            parts = (reply.content[start : start + 50] for start in range(0, len(reply.content), 50))
            return Response(b"".join(map(_payload_part, parts)), mimetype="application/vnd.amazon.eventstream")
        capture.write(self, self.things["endpoint"][name], request, reply)
        return Response(reply.content, content_type=reply.headers["Content-Type"])
