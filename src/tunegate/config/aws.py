"""The parts of the pipeline file that only SageMaker uses. Every key here is public."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from tunegate.config.problems import refusal, validate_options
from tunegate.config.validators import comma_list, environment, known_instance, s3_uri
from tunegate.core.records import StrictModel

MAX_TAGS = 48  # SageMaker takes 50, and tunegate sets two of its own.
MAX_JOB_HOURS = 28 * 24
TAG_TEXT = re.compile(r"[\w .:/=+@-]*")


def _matching(pattern: str, what: str, example: str) -> AfterValidator:
    """Return a validator that requires `pattern`. Its error says that the value is not `what`, and shows `example`."""

    def check(value: str) -> str:
        if not re.fullmatch(pattern, value.strip(), re.ASCII):
            raise refusal(f"That is not {what}.", f"Write it as {example}.")
        return value.strip()

    return AfterValidator(check)


def _bucket(value: str) -> str:
    place = s3_uri(value if ":" in value else f"s3://{value.strip()}").removeprefix("s3://").rstrip("/")
    if not re.fullmatch(r"[a-z0-9.-]+(/[\w=-][\w.=-]*)*", place, re.ASCII) or len(place) > 160:
        raise refusal("A prefix is up to 160 letters, digits and . = - _ /.", "Write BUCKET or s3://BUCKET/PREFIX.")
    return place


def _tags(tags: dict[str, str]) -> dict[str, str]:
    if len(tags) > MAX_TAGS:
        raise refusal(f"There is room for {MAX_TAGS} tags.", "Remove some.")
    for key, value in tags.items():
        if key.lower().startswith(("aws:", "tunegate:")):
            raise refusal(f"Tags such as {key} are reserved.", "Rename it.")
        if not (0 < len(key) <= 128 and len(value) <= 256 and TAG_TEXT.fullmatch(key + value)):
            remedy = "Use letters, digits, spaces and _ . : / = + - @, up to 128 in a key and 256 in a value."
            raise refusal(f"AWS refuses the tag {key}.", remedy)
    return tags


Region = Annotated[str, AfterValidator(str.lower), _matching(r"[a-z]{2,4}(-[a-z]+)+-\d+", "a region", "us-east-1")]
Image = Annotated[
    str,
    _matching(
        r"\d{12}\.dkr\.ecr\.[\w.-]+/[\w./-]+[:@][\w.:-]+",
        "an image in ECR",
        "123456789012.dkr.ecr.us-east-1.amazonaws.com/NAME:TAG",
    ),
]
Hours = Annotated[float, Field(ge=0.01, le=MAX_JOB_HOURS)]
Subnet = Annotated[str, _matching(r"subnet-[0-9a-f]{8,17}", "a subnet's id", "subnet-0a1b2c3d")]
SecurityGroup = Annotated[str, _matching(r"sg-[0-9a-f]{8,17}", "a security group's id", "sg-0a1b2c3d")]
Role = Annotated[
    str,
    _matching(
        r"(arn:aws[a-z-]*:iam::\d{12}:role/([\w+=,.@-]+/)*)?[\w+=,.@-]{1,64}",
        "a role's name or ARN",
        "arn:aws:iam::123456789012:role/NAME",
    ),
]
KmsKey = Annotated[
    str, _matching(r"arn:aws[a-z-]*:kms:[\w:/-]+|alias/[\w/-]+|[0-9a-f-]{36}|mrk-\w+", "a KMS key", "the key's ARN")
]
SecretName = Annotated[
    str, _matching(r"(?!hf_[A-Za-z0-9]{30})[\w/+=.@:-]{1,2048}", "a secret's name", "its name in Secrets Manager")
]
PackageGroup = Annotated[
    str, _matching(r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?", "a package group's name", "support-bot")
]
Alarms = Annotated[list[Annotated[str, Field(min_length=1, max_length=255)]], BeforeValidator(comma_list)]
Prices = dict[
    Annotated[str, AfterValidator(known_instance)],
    Annotated[
        float, BeforeValidator(lambda price: str(price).strip("$ ")), Field(gt=0, le=100_000, allow_inf_nan=False)
    ],
]


class Vpc(StrictModel):
    subnets: Annotated[list[Subnet], BeforeValidator(comma_list), Field(min_length=1, max_length=16)]
    security_groups: Annotated[list[SecurityGroup], BeforeValidator(comma_list), Field(min_length=1, max_length=5)]


class AwsSettings(StrictModel):
    region: Region | None = None
    role: Role | None = None
    bucket: Annotated[str, AfterValidator(_bucket)] | None = None
    """The bucket, as BUCKET or BUCKET/PREFIX."""
    kms_key: KmsKey | None = None
    vpc: Vpc | None = None
    tags: Annotated[dict[str, str], BeforeValidator(environment), AfterValidator(_tags)] = Field(default_factory=dict)
    hub_token_secret: SecretName | None = None
    secrets: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], SecretName] = Field(default_factory=dict)
    """Environment variables for the training job, each mapped to the secret that holds its value."""
    max_cost_usd: Annotated[float, Field(gt=0)] | None = None
    prices: Prices = Field(default_factory=dict)
    """The user's own hourly prices, by which `serve.instance: auto` ranks."""

    @property
    def job_secrets(self) -> dict[str, str]:
        return self.secrets | ({"HF_TOKEN": self.hub_token_secret} if self.hub_token_secret else {})


class Autoscaling(StrictModel):
    min_count: Annotated[int, Field(ge=0, le=1000)] | None = None
    """By default this is `serve.count`. With 0, an idle endpoint has no instance."""
    max_count: Annotated[int, Field(ge=1, le=1000)]
    requests_per_minute: Annotated[float, Field(gt=0)] = 60
    """The load on each instance that autoscaling aims for."""


def checked_region(region: str | None) -> str | None:
    return validate_options(AwsSettings, "aws", {"region": region}).region
