"""The flow's own parameters, as changes to the pipeline file."""

import json
from collections.abc import Mapping
from typing import Any


def as_overrides(parameters: Mapping[str, Any]) -> list[str]:
    """Turn the flow's parameters into KEY=VALUE overrides. An empty field of the form changes nothing."""
    keys = {"data": "data.train", "instance": "serve.instance", "shards": "serve.shards"}
    given = {key: parameters[name] for name, key in keys.items() if parameters.get(name)}
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in given.items()]
