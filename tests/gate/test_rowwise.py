"""The plain-Python evaluator says what Great Expectations says, and each is used where it should be."""

import json
import math
import subprocess
import sys
from random import Random

import pytest

from support.gates.suites import rule, steps, where, write_suite
from tunegate.config.pipeline import GateSettings
from tunegate.gate import expectations
from tunegate.gate.judge import Gate
from tunegate.gate.rowwise import OPERATORS, TYPES, compile_rule
from tunegate.gate.suite import Rule, Suite
from tunegate.pipeline.suites import SCHEMAS, load_gate
from tunegate.stages.check.validation import SERVING_SUITES

NUMBERS = [-1, 0, 1, 2, 0.5, 1.0, 2.5, 2**53]
TEXTS = ["", "a", "b", "1", "it's", "é"]
NONFINITE = [None, math.nan, math.inf, -math.inf]
MISFITS = [True, False, 2**53 + 1, 2**70, "1", 1, math.nan, (1,)]
COLUMNS = ["a", "b", "c", "d"]


def random_table(random, pools):
    """Draw each column from its pool of values. Some columns also get nulls, or values of another type."""
    drawn = []
    for pool in pools:
        nulls = [None] if isinstance(pool[0], str) else NONFINITE
        choices = [pool, pool + nulls, [*pool[:2], None], nulls, [None], pool + MISFITS]
        drawn += random.choices(choices, weights=[6, 6, 3, 1, 1, 1])
    return [tuple(map(random.choice, drawn)) for _ in range(random.choice([0, 1, 3, 12, 12, 12, 12]))]


def is_answered_alike(tested, columns, table):
    """Return whether the plain-Python evaluator answered. If it did, its answer must be Great Expectations'."""
    ours = compile_rule(tested).outcome(columns, table)
    if ours is not None:
        theirs = expectations.evaluate(tested, columns, table)
        said = [(o.success, list(o.matched_rows), list(o.failing_rows), o.observed, o.error) for o in (ours, theirs)]
        assert said[0] == said[1], (tested.type, tested.kwargs, table)
    return ours is not None


def random_arguments(random, type_name, pool):
    low, high = sorted(random.choices(NUMBERS, k=2))
    bounds = random.choice([{"min_value": low}, {"max_value": high}, {"min_value": low, "max_value": high}])

    def flags(*names):
        return {name: random.random() < 0.5 for name in names if random.random() < 0.7}

    pair = {"column_A": "a", "column_B": "b"}
    return {
        "expect_column_values_to_be_between": {"column": "a", **bounds, **flags("strict_min", "strict_max")},
        "expect_column_values_to_be_in_set": {"column": "a", "value_set": random.sample(pool, 3)},
        "expect_column_values_to_not_be_in_set": {"column": "a", "value_set": random.sample(pool, 3)},
        "expect_column_values_to_be_null": {"column": "a"},
        "expect_column_pair_values_to_be_equal": pair,
        "expect_column_pair_values_a_to_be_greater_than_b": pair | flags("or_equal"),
    }[type_name]


def random_condition(random):
    def comparison(column, pool):
        name = random.choice(list(OPERATORS))
        return where(column, name, random.sample(pool, 3) if name.endswith("IN") else random.choice(pool))

    parts = [comparison("c", NUMBERS), comparison("d", TEXTS)]
    return random.choice([*parts, {"type": random.choice(["and", "or"]), "conditions": parts}])


@pytest.mark.parametrize("type_name", TYPES)
def test_both_evaluators_agree_on_random_rules(type_name):
    random = Random(type_name)
    answered = []
    for _ in range(120):
        pool = NUMBERS if type_name.endswith("between") else random.choice([NUMBERS, TEXTS])
        kwargs = random_arguments(random, type_name, pool)
        if random.random() < 0.5:
            kwargs["row_condition"] = random_condition(random)
        tested = Rule(**rule(type_name, kwargs))
        assert not list(expectations.argument_problems(tested))
        answered.append(is_answered_alike(tested, COLUMNS, random_table(random, [pool, pool, NUMBERS, TEXTS])))
    assert 0.6 < sum(answered) / len(answered) < 1


def values_named_by(tested):
    kwargs = tested.kwargs
    named = [kwargs.get("min_value"), kwargs.get("max_value"), *kwargs.get("value_set", [])]
    for condition in tested.conditions:
        named += condition["parameter"] if isinstance(condition["parameter"], list) else [condition["parameter"]]
    return named


@pytest.mark.parametrize("name", SCHEMAS)
def test_both_evaluators_agree_on_the_shipped_rules(gate, name):
    random = Random(name)
    compiled = [tested for tested in gate.suites[name].expectations if compile_rule(tested)]
    assert compiled
    for tested in compiled:
        assert not list(expectations.argument_problems(tested))
        named = values_named_by(tested)
        texts = [value for value in named if isinstance(value, str)] * 2 + TEXTS[:2]
        numbers = [value + step for value in named if isinstance(value, int | float) for step in (-1, 0, 1)] + [0, 1]
        row_type = SCHEMAS[name].tables[tested.meta.table]
        kinds = row_type.__annotations__.values()
        pools = [numbers if {"int", "float"} & set(str(kind).replace("'", " ").split()) else texts for kind in kinds]
        assert is_answered_alike(tested, row_type._fields, [])
        assert is_answered_alike(tested, row_type._fields, [tuple(map(random.choice, pools)) for _ in range(20)])
        for _ in range(4):
            is_answered_alike(tested, row_type._fields, random_table(random, pools))


def test_every_rule_of_a_check_runs_without_great_expectations(gate):
    rules = [tested for name in SERVING_SUITES for tested in gate.suites[name].expectations]
    assert rules
    assert [tested.name for tested in rules if not compile_rule(tested)] == []


BOUNDED = {"column": "loss", "max_value": 5}
IS_NULL = {"type": "nullity", "column": {"name": "step"}, "is_null": False}
LEFT_TO_GREAT_EXPECTATIONS = {
    "another type": (rule("expect_column_mean_to_be_between"), [1.0, 20.0]),
    "mostly": (rule(kwargs=BOUNDED | {"mostly": 0.9}), [1.0, 9.0]),
    "another condition": (rule(kwargs=BOUNDED | {"row_condition": IS_NULL}), [1.0, 9.0]),
    "mixed types": (rule(), [1.0, "text"]),
    "a number that a float cannot hold": (rule(), [2**53 + 1]),
}


@pytest.fixture
def asked(monkeypatch):
    """Collect the names of the rules that Great Expectations is asked to run."""
    names = []
    evaluate = expectations.evaluate
    monkeypatch.setattr(expectations, "evaluate", lambda *given: names.append(given[0].name) or evaluate(*given))
    return names


@pytest.mark.parametrize(("declined", "losses"), LEFT_TO_GREAT_EXPECTATIONS.values(), ids=LEFT_TO_GREAT_EXPECTATIONS)
def test_anything_else_goes_to_great_expectations(asked, declined, losses):
    suites = {"training": Suite(name="training", expectations=[declined])}
    report = Gate(suites, SCHEMAS, use_rowwise=True).judge(steps(*losses))
    assert set(asked) == {"mine"}
    assert report.verdict == "blocked"
    assert report == Gate(suites, SCHEMAS).judge(steps(*losses))


def test_the_pipelines_gate_is_judged_by_great_expectations_but_its_searches_are_not(asked, tmp_path):
    gate = load_gate(GateSettings(suites=[write_suite(tmp_path, rule())]))
    assert "mine" in gate.blocking_rules([steps(9.0)])
    assert asked == []
    assert "mine" in {finding.rule for finding in gate.judge(steps(9.0)).errors}
    assert "mine" in asked


def test_an_equal_table_is_validated_once(asked, tmp_path):
    gate = load_gate(GateSettings(suites=[write_suite(tmp_path, rule())]))
    blocked = ["mine" in {finding.rule for finding in gate.judge(steps(loss)).errors} for loss in (9.0, 1.0, 9.0)]
    assert (blocked, asked.count("mine")) == ([True, False, True], 2)


def test_loading_a_gate_imports_neither_great_expectations_nor_pandas(tmp_path):
    script = """
import importlib, json, pkgutil, sys
import tunegate.gate
from tunegate.pipeline.suites import load_gate
from tunegate.config.pipeline import GateSettings
for module in pkgutil.iter_modules(tunegate.gate.__path__, "tunegate.gate."):
    importlib.import_module(module.name)
gate = load_gate(GateSettings(suites=[sys.argv[1]]))
assert all(suite.digest for suite in gate.suites.values())
print(json.dumps(list(sys.modules)))
"""
    imported = json.loads(subprocess.check_output([sys.executable, "-c", script, write_suite(tmp_path, rule())]))
    assert not {"great_expectations", "pandas"} & set(imported)
