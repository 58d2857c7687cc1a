"""Turns rows into token ids, with labels that put the loss on the assistant's turns only.

Planning, training and evaluation all use this module, so the data gate judges exactly what is trained.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from tunegate.core.errors import StageFailed
from tunegate.data.rows import REASONING_KEYS, Message, Row, reasoning_of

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
    """The row's examples, cut to the maximum length. There are several only if the template rewrites earlier answers.
    """
    full_tokens: int
    cut_answer_tokens: int
    drops_reasoning: bool = False
    rejected: Example | None = None
    """In a preference pair, the prompt with the rejected answer."""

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
    """Apply the chat template. With `prompting`, the text ends with the opening of the assistant's turn."""
    # Each template has its own name for a turn's reasoning.
    turns = [dict.fromkeys(REASONING_KEYS, text) | turn if (text := reasoning_of(turn)) else turn for turn in turns]
    try:
        return str(tokenizer.apply_chat_template(turns, tools or None, tokenize=False, add_generation_prompt=prompting))
    except Exception as error:  # A template can raise anything.
        raise ValueError(f"the model's chat template refuses it ({error})") from None


def prompt_ids(turns: Sequence[Message], tokenizer: Any, tools: Sequence[Any] | None = None) -> list[int]:
    """Tokenize a prompt as an inference server would."""
    if tokenizer.chat_template:
        return list(
            tokenizer(render(turns, tokenizer, prompting=True, tools=tools), add_special_tokens=False)["input_ids"]
        )
    return list(tokenizer("\n\n".join(turn["content"] for turn in turns))["input_ids"])


def encode_rows(rows: Sequence[Row], tokenizer: Any, max_length: int | None) -> Iterator[EncodedRow | ValueError]:
    """Yield, for each row in order, its token ids or the error that says why it cannot be encoded."""
    rejected = _encode(list(filter(None, (row.rejected_row for row in rows))), tokenizer, max_length)
    for row, encoded in zip(rows, _encode(rows, tokenizer, max_length), strict=True):
        other = next(rejected) if row.rejected else None
        if isinstance(other, EncodedRow) and isinstance(encoded, EncodedRow):
            full_tokens = max(encoded.full_tokens, other.full_tokens)
            cut = max(encoded.cut_answer_tokens, other.cut_answer_tokens)
            yield replace(encoded, rejected=other.examples[0], full_tokens=full_tokens, cut_answer_tokens=cut)
        else:
            yield other if isinstance(other, ValueError) else encoded


def _encode(rows: Sequence[Row], tokenizer: Any, max_length: int | None) -> Iterator[EncodedRow | ValueError]:
    texts: list[list[str] | ValueError] = []
    for row in rows:
        try:
            texts.append(_chat_texts(row, tokenizer) if tokenizer.chat_template and not row.is_text else [])
        except ValueError as error:
            texts.append(error)
    # Tokenizing all the texts in one call is several times as fast as one call for each.
    flat = [text for row_texts in texts if isinstance(row_texts, list) for text in row_texts]
    options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
    ids = iter(tokenizer(flat, **options)["input_ids"] if flat else ())
    for row, row_texts in zip(rows, texts, strict=True):
        if isinstance(row_texts, ValueError):
            yield row_texts
            continue
        try:
            whole = _chat_examples([next(ids) for _ in row_texts]) if row_texts else [_plain_example(row, tokenizer)]
        except ValueError as error:
            yield error
            continue
        kept = [Example(example.input_ids[:max_length], example.labels[:max_length]) for example in whole]
        cut = sum(full.trained_tokens - part.trained_tokens for full, part in zip(whole, kept, strict=True))
        yield EncodedRow(
            row, kept, max(len(example.input_ids) for example in whole), cut, _drops_reasoning(row, row_texts)
        )


def _drops_reasoning(row: Row, texts: Sequence[str]) -> bool:
    """Return whether the reasoning of a trained turn is missing from the texts that `_chat_texts` rendered."""
    reasonings = (reasoning_of(row.messages[turn]).strip() for turn in reversed(row.trained_turns))
    return any(reasoning not in answered for reasoning, answered in zip(reasonings, texts[1::2] or [""], strict=False))


def _plain_example(row: Row, tokenizer: Any) -> Example:
    """Encode a row without a chat template, adding the start and end tokens if the text lacks them."""
    if row.needs_template:
        raise ValueError("it is a conversation, but the model has no chat template")
    start = tokenizer.bos_token
    end = tokenizer.eos_token
    first = row.messages[0]["content"]
    last = row.messages[-1]["content"]
    ids = tokenizer(first, add_special_tokens=not (start and first.startswith(start)), verbose=False)["input_ids"]
    if row.is_text:
        labels = [IGNORED, *ids[1:]][: len(ids)]
    else:
        # The answer is tokenized separately, because a server tokenizes the prompt before there is any answer.
        if not ids:
            raise ValueError("its prompt is empty")
        answer = tokenizer(last, add_special_tokens=False, verbose=False)["input_ids"]
        labels = [IGNORED] * len(ids) + answer
        ids = ids + answer
    is_ended = not end or last.rstrip().endswith(end) or labels[-1:] == [tokenizer.eos_token_id]
    stop = [] if is_ended else [tokenizer.eos_token_id]
    return Example(ids + stop, labels + stop)


def _chat_texts(row: Row, tokenizer: Any) -> list[str]:
    """Render two texts for each trained answer, last answer first: its prompt, and its prompt with the answer.

    The difference between the two locates the answer, so the template needs no generation markers.
    """
    texts = [text for turn in reversed(row.trained_turns) for text in _prompt_and_answered(row, turn, tokenizer)]
    if row.uses_tools:
        rendered = "".join(texts)
        calls = [call for turn in row.trained_turns for call in row.messages[turn].get("tool_calls", [])]
        answers = "".join(whole[len(prompt) :] for prompt, whole in zip(texts[::2], texts[1::2], strict=True))
        for entries, place in ((calls, answers), (row.tools or [], rendered)):
            if lost := [name for entry in entries if (name := entry["function"]["name"]) not in place]:
                raise ValueError(
                    f"the chat template leaves out the tool {lost[0]}: set data.chat_template to one that renders tools"
                )
    return texts


def _chat_examples(texts: list[list[int]]) -> list[Example]:
    """Build examples from the token ids of the texts that `_chat_texts` rendered.

    A conversation usually gives one example. Some templates rewrite earlier answers, for instance to drop their
    reasoning. Such an answer becomes an example of its own, in the form in which the model would have written it.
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


def _prompt_and_answered(row: Row, turn: int, tokenizer: Any) -> tuple[str, str]:
    """Return the prompt of this turn as a server renders it, and that same prompt followed by the answer."""
    before = row.messages[:turn]
    answer = row.messages[turn]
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
        gap, content, end_of_turn = "", whole[len(opening.rstrip()) :].lstrip(), ""
    else:
        gap = "" if prompt[-1:].isspace() else opening[len(opening.rstrip()) :]
        content = answer["content"]
    if opened := OPEN_TAG.search(prompt):
        content = content.removeprefix(opened[1]).lstrip()
        # If the tag were left open, the whole answer would count as reasoning.
        if "think" in opened[1] and (closing := opened[1].replace("<", "</")) not in content:
            content = f"{reasoning_of(answer)}\n{closing}\n\n{content}"
    return prompt, prompt + gap + content + end_of_turn


def special_tokens(tokenizer: Any) -> dict[int, str]:
    return {number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special}


def ending_token(row: EncodedRow, special: Collection[int]) -> int | None:
    """Return the special token that ends the row's answer, or None if there is none or the answer was cut."""
    labels = [] if row.cut_answer_tokens else row.examples[0].labels[-END_OF_TURN_TOKENS:]
    return next((label for label in reversed(labels) if label in special), None)


def marked_text(example: Example, tokenizer: Any) -> str:
    """Decode an example, with the trained tokens between « and »."""
    runs = groupby(zip(example.input_ids, example.labels, strict=True), lambda pair: pair[1] != IGNORED)
    texts = ((is_trained, tokenizer.decode([token for token, _ in run])) for is_trained, run in runs)
    return "".join(f"«{text}»" if is_trained else text for is_trained, text in texts)
