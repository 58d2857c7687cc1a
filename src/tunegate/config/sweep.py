"""`train.sweep`: the options to try, and their combinations."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from tunegate.config.problems import Problem
from tunegate.config.trainer_options import (
    BOOKKEEPING_OPTIONS,
    LORA_ACCEPTED,
    RENAMED,
    check_options_once,
    translate_old_options,
)

MOST_TRIALS = 64
LORA = "lora."
# Trials that differed in these would not be scored alike.
SCORING_OPTIONS = (
    *("max_length", "packing", "eval_packing", "per_device_eval_batch_size", "eval_strategy", "eval_steps"),
    *("load_best_model_at_end", "metric_for_best_model", "greater_is_better"),
)
LOSS_OPTIONS = ("beta", "loss_type", "loss_weights", "label_smoothing", "label_smoothing_factor", "f_divergence_type")

Sweep = dict[str, list[Any]]


def combinations(sweep: Sweep) -> list[dict[str, Any]]:
    return [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]


def by_section(chosen: Mapping[str, Any], objective: str) -> dict[str, dict[str, Any]]:
    """Sort a combination's options into the sections of `train`."""
    return {
        objective: {name: value for name, value in chosen.items() if not name.startswith(LORA)},
        "lora": {name.removeprefix(LORA): value for name, value in chosen.items() if name.startswith(LORA)},
    }


def _flattened(given: Mapping[Any, Any], objective: str) -> Iterator[tuple[str, Any]]:
    """`--set train.sweep.lora.r=[8,16]` nests what a file may write with a dot."""
    for key, values in given.items():
        inner = values if isinstance(values, dict) else {"": values}
        for name, own in inner.items():
            option = f"{key}.{name}".rstrip(".").removeprefix("train.").removeprefix(f"{objective}.")
            yield LORA + option if RENAMED.get(option, option) in LORA_ACCEPTED else option, own


def _shape_problems(sweep: Mapping[str, Any]) -> Iterator[Problem]:
    for name, values in sweep.items():
        if not isinstance(values, list) or not values:
            remedy = "Put the values to try in square brackets, with commas between them."
            yield Problem(f"train.sweep.{name}", "It must be a list of values.", remedy)
    count = math.prod(len(values) for values in sweep.values() if isinstance(values, list))
    if count > MOST_TRIALS:
        message = f"It has {count:,} combinations, and the limit is {MOST_TRIALS}."
        yield Problem("train.sweep", message, "Try fewer values at a time.")


def _scoring_problems(sweep: Sweep, options: Mapping[str, Any], objective: str) -> Iterator[Problem]:
    for name in sweep:
        key = f"train.sweep.{name}"
        if name in SCORING_OPTIONS or name in BOOKKEEPING_OPTIONS:
            yield Problem(key, "It must be the same in every trial.", f"Set one value in train.{objective}.")
        if name in LOSS_OPTIONS and str(options.get("metric_for_best_model") or "loss").endswith("loss"):
            metric = "rewards/accuracies" if objective == "dpo" else "mean_token_accuracy"
            remedy = f"Set train.{objective}.metric_for_best_model to {metric}."
            yield Problem(key, "It changes what the loss means, and trials are ranked by their loss.", remedy)
    if "num_train_epochs" in sweep and min(sweep.get("max_steps", [options.get("max_steps", 0)])) > 0:
        message = "max_steps overrides it, so its values would all train alike."
        yield Problem("train.sweep.num_train_epochs", message, "Remove one of the two.")
    if options.get("load_best_model_at_end") is False or options.get("eval_strategy") == "no":
        remedy = f"Remove load_best_model_at_end and eval_strategy from train.{objective}."
        yield Problem("train.sweep", "Each trial is evaluated, and keeps its best checkpoint.", remedy)


def _section(train: Mapping[str, Any], name: str) -> dict[str, Any]:
    return train[name] if isinstance(train.get(name), dict) else {}


def check_sweep(train: Mapping[str, Any]) -> tuple[Sweep, list[Problem]]:
    """Return the sweep under the options' current names and types. The other sections must be sound already."""
    objective = "dpo" if str(train.get("objective")).strip().lower() == "dpo" else "sft"
    given = dict(_flattened(train["sweep"], objective))
    if problems := list(_shape_problems(given)):
        return {}, problems
    sweep: Sweep = {}
    for chosen in combinations(given):
        for section, options in by_section(chosen, objective).items():
            prefix = LORA if section == "lora" else ""
            typed, found = check_options_once(section, _section(train, section) | options)
            problems += [each._replace(key=each.key.replace(f"{section}.", f"sweep.{prefix}", 1)) for each in found]
            for given_name, value in options.items() if not found else ():
                name = RENAMED.get(given_name, given_name)
                if name not in translate_old_options(section, {given_name: value})[0]:
                    remedy = "Use the option's current name, such as warmup_steps or bf16, and no auto."
                    problems.append(
                        Problem(f"train.sweep.{prefix}{given_name}", "It cannot be swept like this.", remedy)
                    )
                elif typed[name] not in sweep.setdefault(prefix + name, []):
                    sweep[prefix + name].append(typed[name])
    problems += _scoring_problems(sweep, _section(train, objective), objective)
    return sweep, list(dict.fromkeys(problems))
