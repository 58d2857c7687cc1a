"""From rows to token ids, with loss on the assistant's turns alone.

Plan, training and evaluation all use this, so the gate judges exactly what is trained.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from tunegate.core.errors import StageFailed
from tunegate.data.rows import Message, Row

IGNORED = -100
ANSWER_MARK = "tunegate-answer-mark"
OPEN_TAG = re.compile(r"(<\w+>)\s*\Z")
# Templates add at most a line break or two after the token that ends a turn.
END_OF_TURN_TOKENS = 3


@dataclass(frozen=True, slots=True)
class Example:
    input_ids: list[int]
    labels: list[int]

    @property
    def trained_tokens(self) -> int:
        return len(self.labels) - self.labels.count(IGNORED)


@dataclass(frozen=True, slots=True)
class EncodedRow:
    row: Row
    examples: list[Example]
    """Truncated. Usually one; see `_chat_examples`."""
    full_tokens: int
    cut_answer_tokens: int

    @property
    def answer_tokens(self) -> int:
        return sum(example.trained_tokens for example in self.examples)

    def count_trained(self, token_ids: Collection[int]) -> int:
        return sum(example.labels.count(token) for example in self.examples for token in token_ids)


def load_tokenizer(folder: Path, label: str, chat_template: str | None = None) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        message = f"transformers cannot load its tokenizer: {' '.join(str(error).split())[:300]}"
        remedy = "Restore the tokenizer's files. One that needs the model's own code is not run."
        raise StageFailed.of("model.tokenizer", label, message, remedy) from None
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    return tokenizer


def render(turns: Sequence[Message], tokenizer: Any, *, prompting: bool, tools: Sequence[Any] | None = None) -> str:
    try:
        return str(tokenizer.apply_chat_template(list(turns), tools, tokenize=False, add_generation_prompt=prompting))
    except Exception as error:  # a template can raise anything
        raise ValueError(f"the model's chat template refuses it ({error})") from None


def prompt_ids(turns: Sequence[Message], tokenizer: Any) -> list[int]:
    """As a server makes them."""
    if tokenizer.chat_template:
        return list(tokenizer(render(turns, tokenizer, prompting=True), add_special_tokens=False)["input_ids"])
    return list(tokenizer("\n\n".join(turn["content"] for turn in turns))["input_ids"])


def encode_rows(rows: Sequence[Row], tokenizer: Any, max_length: int | None) -> Iterator[EncodedRow | ValueError]:
    """For each row in turn its ids, or why this tokenizer cannot take it."""
    texts: list[list[str] | ValueError] = []
    for row in rows:
        try:
            texts.append(_chat_texts(row, tokenizer) if tokenizer.chat_template and not row.is_text else [])
        except ValueError as error:
            texts.append(error)
    # Together, which is several times as fast.
    flat = [text for own in texts if isinstance(own, list) for text in own]
    options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
    ids = iter(tokenizer(flat, **options)["input_ids"] if flat else ())
    for row, own in zip(rows, texts, strict=True):
        if isinstance(own, ValueError):
            yield own
            continue
        try:
            whole = _chat_examples([next(ids) for _ in own]) if own else [_plain_example(row, tokenizer)]
        except ValueError as error:
            yield error
            continue
        kept = [Example(example.input_ids[:max_length], example.labels[:max_length]) for example in whole]
        cut = sum(full.trained_tokens - part.trained_tokens for full, part in zip(whole, kept, strict=True))
        yield EncodedRow(row, kept, max(len(example.input_ids) for example in whole), cut)


def _plain_example(row: Row, tokenizer: Any) -> Example:
    """The tokenizer's start and end are added where the text does not bring them."""
    if row.needs_template:
        raise ValueError("it is a conversation, but the model has no chat template")
    start, end = tokenizer.bos_token, tokenizer.eos_token
    first, last = row.messages[0]["content"], row.messages[-1]["content"]
    ids = tokenizer(first, add_special_tokens=not (start and first.startswith(start)), verbose=False)["input_ids"]
    if row.is_text:
        labels = [IGNORED, *ids[1:]][: len(ids)]
    else:
        # Apart, because a server sees the prompt's tokens before there is an answer to merge them with.
        if not ids:
            raise ValueError("its prompt is empty")
        answer = tokenizer(last, add_special_tokens=False, verbose=False)["input_ids"]
        ids, labels = ids + answer, [IGNORED] * len(ids) + answer
    is_ended = not end or last.rstrip().endswith(end) or labels[-1:] == [tokenizer.eos_token_id]
    stop = [] if is_ended else [tokenizer.eos_token_id]
    return Example(ids + stop, labels + stop)


def _chat_texts(row: Row, tokenizer: Any) -> list[str]:
    """Finds each answer, from the last, by rendering up to it. That needs no generation markers in the template."""
    texts = [text for turn in reversed(row.trained_turns) for text in _texts(row, turn, tokenizer)]
    if row.uses_tools:
        rendered = "".join(texts)
        calls = [call for turn in row.trained_turns for call in row.messages[turn].get("tool_calls", [])]
        answers = "".join(whole[len(prompt) :] for prompt, whole in zip(texts[::2], texts[1::2], strict=True))
        for entries, place in ((calls, answers), (row.tools or [], rendered)):
            if lost := [name for entry in entries if (name := entry["function"]["name"]) not in place]:
                raise ValueError(
                    f"the chat template leaves out the tool {lost[0]}: name one with tools in data.chat_template"
                )
    return texts


def _chat_examples(texts: list[list[int]]) -> list[Example]:
    """Some templates rewrite earlier answers, to drop their reasoning for one.

    Such an answer is trained as an example of its own, as the model would have written it.
    """
    examples: list[Example] = []
    for prompt, answered in zip(texts[::2], texts[1::2], strict=True):
        if not examples or examples[-1].input_ids[: len(answered)] != answered:
            examples.append(Example(answered, [IGNORED] * len(answered)))
        # The prompt's last token can merge with the answer's first.
        start = len(prompt)
        while answered[:start] != prompt[:start]:
            start -= 1
        start = max(1, start)
        examples[-1].labels[start : len(answered)] = answered[start:]
    return examples


def _texts(row: Row, turn: int, tokenizer: Any) -> tuple[str, str]:
    """The prompt as a server renders it, and that same prompt followed by this turn's answer."""
    before, answer = row.messages[:turn], row.messages[turn]
    prompt = render(before, tokenizer, prompting=True, tools=row.tools)
    whole = render([*before, answer], tokenizer, prompting=False, tools=row.tools)
    if whole.startswith(prompt):
        return prompt, whole
    # Mistral's template drops the system message once the answer is there, and DeepSeek's drops an opening <think>.
    marked = render(
        [*before, {"role": "assistant", "content": ANSWER_MARK}], tokenizer, prompting=False, tools=row.tools
    )
    opening, found, end_of_turn = marked.rpartition(ANSWER_MARK)
    if not found:
        raise ValueError("the model's chat template leaves its answer out")
    if "tool_calls" in answer:
        if not whole.startswith(opening.rstrip()):
            raise ValueError("the model's chat template renders its prompt differently once a tool is called")
        return prompt, prompt + whole[len(opening.rstrip()) :].lstrip()
    gap = "" if prompt[-1:].isspace() else opening[len(opening.rstrip()) :]
    content = answer["content"]
    if opened := OPEN_TAG.search(prompt):
        content = content.removeprefix(opened[1]).lstrip()
        # Left open, all of the answer would count as reasoning.
        if "think" in opened[1] and (closing := opened[1].replace("<", "</")) not in content:
            content = f"{answer.get('reasoning_content', '')}\n{closing}\n\n{content}"
    return prompt, prompt + gap + content + end_of_turn


def special_tokens(tokenizer: Any) -> dict[int, str]:
    return {number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special}


def ending_token(row: EncodedRow, special: Collection[int]) -> int | None:
    """The special token with which a whole answer ends."""
    labels = [] if row.cut_answer_tokens else row.examples[0].labels[-END_OF_TURN_TOKENS:]
    return next((label for label in reversed(labels) if label in special), None)


def marked_text(example: Example, tokenizer: Any) -> str:
    """With what is trained between « and »."""
    runs = groupby(zip(example.input_ids, example.labels, strict=True), lambda pair: pair[1] != IGNORED)
    texts = ((is_trained, tokenizer.decode([token for token, _ in run])) for is_trained, run in runs)
    return "".join(f"«{text}»" if is_trained else text for is_trained, text in texts)
