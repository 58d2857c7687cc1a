"""Checks a request against botocore's model of the service. botocore's own client checks only types and minimums."""

from functools import cache

import botocore.session
import regex


class Refusal(Exception):
    def __init__(self, message, code="ValidationException", status=400, **fields):
        super().__init__(message)
        self.code, self.status, self.fields = code, status, fields


@cache
def service(name):
    return botocore.session.get_session().get_service_model(name)


def _matches(pattern, value):
    """The patterns are Java's, which ends a text with \\z."""
    return not pattern or regex.fullmatch(pattern.replace(r"\z", r"\Z"), value)


def check(shape, value, path="request"):
    limits, kind = shape.metadata, shape.type_name
    size = value if isinstance(value, int | float) else len(value)
    if kind != "structure" and not limits.get("min", size) <= size <= limits.get("max", size):
        raise Refusal(f"Value at '{path}' failed to satisfy constraint: {limits}")
    if kind == "structure":
        if wrong := (set(shape.required_members) - value.keys()) | (value.keys() - shape.members.keys()):
            raise Refusal(f"'{path}' lacks, or may not have, {sorted(wrong)}")
        for key, item in value.items():
            check(shape.members[key], item, f"{path}.{key}")
    elif kind == "list":
        for item in value:
            check(shape.member, item, path)
    elif kind == "map":
        for key, item in value.items():
            check(shape.key, key, path)
            check(shape.value, item, f"{path}.{key}")
    elif kind == "string" and not (value in limits.get("enum", [value]) and _matches(limits.get("pattern"), value)):
        raise Refusal(f"Value '{value}' at '{path}' failed to satisfy constraint")
