"""The values of the pipeline file's `quality` section that say how answers are scored. Every key here is public."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from tunegate.config.problems import NOT_BLANK, refusal, suggest
from tunegate.config.validators import comma_list
from tunegate.core.records import StrictModel

METRICS = ("exact", "json_valid", "json_fields", "label", "number", "tool_call", "chrf", "preference", "judge")
MACRO_F1 = "label.macro_f1"
OVERLAP = "chrf"
NO_CALL = "tool_call.none"
FINISHED = "finished"
AFTER_TOOL = "after_tool."
"""The scores of the replies to a tool's result begin with this."""
OWN_METRIC = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*", re.ASCII)


def metric_name(name: str) -> str:
    if OWN_METRIC.fullmatch(name.strip()):
        return name.strip()
    if (folded := re.sub(r"[ -]", "_", name.strip().lower())) not in METRICS:
        raise refusal(f"There is no metric {name}.", f"{suggest(name, METRICS)} Your own is written module:function.")
    return folded


def metric_of(score: str) -> str:
    """Return the metric that gives a score. `json_fields.category` is a score of the metric `json_fields`."""
    score = score.removeprefix(AFTER_TOOL)
    return score if OWN_METRIC.fullmatch(score) else score.partition(".")[0]


def prefix_of(score: str) -> str:
    return AFTER_TOOL if score.startswith(AFTER_TOOL) else ""


def is_field(score: str) -> bool:
    return score.removeprefix(AFTER_TOOL).startswith("json_fields.")


def _floors(floors: dict[str, float]) -> dict[str, float]:
    checked = {}
    for written, floor in floors.items():
        given = metric_of(written.strip())
        prefix = prefix_of(written.strip())
        name = metric_name(given) + written.strip().removeprefix(prefix + given)
        if name not in (metric_of(name), MACRO_F1, NO_CALL) and not is_field(name):
            remedy = f"Only json_fields.FIELD, {MACRO_F1}, {NO_CALL} and {AFTER_TOOL}SCORE have a dot."
            raise refusal(f"There is no score {written}.", remedy)
        if not 0 < floor <= 1:
            raise refusal(f"The floor of {written} must be above 0 and at most 1.", "Write 80% as 0.8.")
        checked[prefix + name] = floor
    return checked


def api_address(url: str) -> str:
    """Return the address of an OpenAI-style API up to its routes, however much of them was typed."""
    try:
        parts = urlsplit(url.strip())
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_usable = False
    if not is_usable:
        raise refusal("That is no address of a server.", "Write it as https://HOST/v1.")
    if parts.username or parts.query:
        raise refusal("An address with a password or a query may hold a secret.", "Pass the key in a variable.")
    return f"{parts.scheme}://{parts.netloc}{re.sub(r'(/chat)?/completions$', '', parts.path.rstrip('/')) or '/v1'}"


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]{0,63}", name):
        raise refusal("It must be the name of an environment variable, not the key.", "Write OPENAI_API_KEY, say.")
    return name


VariableName = Annotated[str, AfterValidator(_variable_name)]
MetricNames = Annotated[list[Annotated[str, AfterValidator(metric_name)]], BeforeValidator(comma_list)]
Floors = Annotated[dict[str, float], AfterValidator(_floors)]


class Judge(StrictModel):
    url: Annotated[str, AfterValidator(api_address)]
    model: Annotated[str, Field(pattern=NOT_BLANK)] | None = None
    key_variable: VariableName | None = None
    criteria: Annotated[str, Field(pattern=NOT_BLANK)] | None = None
