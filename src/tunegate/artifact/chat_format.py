"""Finds out how a chat template writes tools, calls and reasoning, by rendering a sample conversation."""

import json
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

from tunegate.artifact import template
from tunegate.artifact.rendering import default_template

MOST_STEPS = 100_000
QUESTION = {"role": "user", "content": "Will it rain in Oslo this week?"}
ARGUMENTS = {"city": "Oslo", "days": 7}
TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": "get_forecast",
        "description": "Get the weather forecast for a city.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "The name of the city."},
                "days": {"type": "integer", "description": "How many days to cover."},
            },
            "required": ["city"],
        },
    },
}
NAME = TOOL["function"]["name"]


class ChatFormat(NamedTuple):
    prompt: str
    """This is the sample question with its tool. It is empty if the template fails on it."""
    call: str
    """This is what follows the question when the tool is called. It is empty if the template leaves the call out."""
    opening: str
    answer: str
    """These follow the question when an answer is asked for, and when a plain one is given."""
    can_think: bool
    failure: str

    @property
    def shows_tools(self) -> bool:
        return NAME in self.prompt


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


class _Renderer(ImmutableSandboxedEnvironment):
    """Renders as transformers does, and so as vLLM does, but gives up on a template that works too long."""

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        self.filters["tojson"] = lambda value, ensure_ascii=False, **more: json.dumps(
            value, ensure_ascii=ensure_ascii, **more
        )
        self.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime, "bos_token": "", "eos_token": ""}
        self._steps = 0

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        result = super().call(context, function, *arguments, **options)
        self._steps += len(result) if isinstance(result, range) else 1
        return result if self._steps <= MOST_STEPS else _refuse("it takes too many steps")


def chat_format(chat_template: Any) -> ChatFormat:
    """Describe a template, or the one for tools in a list of named ones."""
    named = chat_template if isinstance(chat_template, list) else []
    for_tools = (each.get("template") for each in named if isinstance(each, Mapping) and each.get("name") == "tool_use")
    return _chat_format(str(next(for_tools, None) or default_template(chat_template) or ""))


@lru_cache(maxsize=16)
def _chat_format(text: str) -> ChatFormat:
    failures = []

    def rendered(*answers: Mapping[str, Any]) -> str:
        try:
            compiled = _Renderer().from_string(template.as_trained(text))
            return compiled.render(messages=[QUESTION, *answers], tools=[TOOL], add_generation_prompt=not answers)
        except Exception as error:  # A template can raise anything.
            failures.append(str(error).partition("\n")[0][:200])
            return ""

    def after_question(whole: str) -> str:
        return whole.rpartition(QUESTION["content"])[2]

    def call(arguments: Any) -> str:
        # Mistral's templates insist on an id of nine characters.
        made = {"id": "call00001", "type": "function", "function": {"name": NAME, "arguments": arguments}}
        return after_question(rendered({"role": "assistant", "content": "", "tool_calls": [made]}))

    prompt = rendered()
    written = call(ARGUMENTS) or call(json.dumps(ARGUMENTS))
    return ChatFormat(
        prompt=prompt,
        call=written if NAME in written else "",
        opening=after_question(prompt),
        answer=after_question(rendered({"role": "assistant", "content": "Yes."})),
        can_think="enable_thinking" in text,
        failure="" if prompt or not failures else failures[0],
    )
