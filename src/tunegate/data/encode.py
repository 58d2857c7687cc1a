"""From a conversation to token ids, with loss on the assistant's turns alone.

Plan, training and evaluation all use these ids, so the gate judges exactly what is trained.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from tunegate.data.rows import Message, Row

IGNORED = -100
ANSWER_MARK = "tunegate-answer-mark"
OPEN_TAG = re.compile(r"(<\w+>)\s*\Z")
# Templates add at most a line break or two after that token.
END_OF_TURN_TOKENS = 3


@dataclass(frozen=True)
class Example:
    input_ids: list[int]
    labels: list[int]


@dataclass(frozen=True)
class EncodedRow:
    row: Row
    examples: list[Example]
    """Truncated. Usually one; see `_encode_chat`."""
    prompt_ids: list[int]
    """What a server is given before the last answer."""
    full_tokens: int
    cut_answer_tokens: int

    @property
    def answer_tokens(self) -> int:
        return sum(label != IGNORED for example in self.examples for label in example.labels)

    def count_trained(self, token_ids: Collection[int]) -> int:
        return sum(label in token_ids for example in self.examples for label in example.labels)


def encode_row(row: Row, tokenizer: Any, max_length: int | None) -> EncodedRow:
    """Raises ValueError, with the cause, for a row that this tokenizer cannot take."""
    encode = _encode_chat if tokenizer.chat_template else _encode_plain
    whole, prompt_ids = encode(row.messages, tokenizer)
    kept = [Example(example.input_ids[:max_length], example.labels[:max_length]) for example in whole]
    cut = sum(
        label != IGNORED for full, part in zip(whole, kept, strict=True) for label in full.labels[len(part.labels) :]
    )
    return EncodedRow(row, kept, prompt_ids, max(len(example.input_ids) for example in whole), cut)


def _encode_plain(messages: Sequence[Message], tokenizer: Any) -> tuple[list[Example], list[int]]:
    if [message["role"] for message in messages] != ["user", "assistant"]:
        raise ValueError("it is a conversation, but the model has no chat template (use its instruct version)")
    # Apart, because a server sees the prompt's tokens before there is an answer to merge them with.
    prompt = tokenizer(messages[0]["content"])["input_ids"]
    answer = tokenizer(messages[1]["content"], add_special_tokens=False)["input_ids"]
    if not prompt:
        raise ValueError("its prompt is empty")
    answer += [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return [Example(prompt + answer, [IGNORED] * len(prompt) + answer)], prompt


def _encode_chat(messages: Sequence[Message], tokenizer: Any) -> tuple[list[Example], list[int]]:
    """Finds each answer by rendering up to it, which needs no generation markers in the template.

    Some templates rewrite earlier answers, to drop their reasoning for one. Such an answer is trained as an example
    of its own, as the model would have written it.
    """

    examples: list[Example] = []
    prompts = []
    for turn in reversed([index for index, message in enumerate(messages) if message["role"] == "assistant"]):
        prompt, answered = (
            tokenizer(text, add_special_tokens=False)["input_ids"] for text in _texts(messages[: turn + 1], tokenizer)
        )
        prompts.append(prompt)
        if not examples or examples[-1].input_ids[: len(answered)] != answered:
            examples.append(Example(answered, [IGNORED] * len(answered)))
        # The prompt's last token can merge with the answer's first.
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(prompt, answered, strict=False))
        start = max(1, len(list(shared)))
        examples[-1].labels[start : len(answered)] = answered[start:]
    return examples, prompts[0]


def render(turns: Sequence[Message], tokenizer: Any, *, prompting: bool) -> str:
    try:
        return str(tokenizer.apply_chat_template(list(turns), tokenize=False, add_generation_prompt=prompting))
    except Exception as error:  # a template can raise anything
        raise ValueError(f"the model's chat template refuses it ({error})") from None


def _texts(turns: Sequence[Message], tokenizer: Any) -> tuple[str, str]:
    """The prompt as a server renders it, and that same prompt followed by the last answer."""
    prompt, whole = render(turns[:-1], tokenizer, prompting=True), render(turns, tokenizer, prompting=False)
    if whole.startswith(prompt):
        return prompt, whole
    # Mistral's template drops the system message once the answer is there, and DeepSeek's drops an opening <think>.
    marked = render([*turns[:-1], {"role": "assistant", "content": ANSWER_MARK}], tokenizer, prompting=False)
    before, found, end_of_turn = marked.rpartition(ANSWER_MARK)
    if not found:
        raise ValueError("the model's chat template leaves its answer out")
    gap = "" if prompt[-1:].isspace() else before[len(before.rstrip()) :]
    answer = turns[-1]["content"]
    if opened := OPEN_TAG.search(prompt):
        answer = answer.removeprefix(opened[1]).lstrip()
    return prompt, prompt + gap + answer + end_of_turn


def end_of_turn_token(tokenizer: Any, rows: Sequence[EncodedRow]) -> int | None:
    """The special token with which the template ends an answer."""
    special = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
    labels = next((row.examples[0].labels for row in rows if not row.cut_answer_tokens), [])
    return next((label for label in reversed(labels[-END_OF_TURN_TOKENS:]) if label in special), None)
