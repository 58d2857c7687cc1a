"""Suites alone decide the verdict, and a gate blocks when a rule could not be judged."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from random import Random

import great_expectations as gx
import pytest

from support.gates.suites import BETWEEN, rule, steps, where, write_suite
from support.models.tiny import rules
from tunegate.config.pipeline import GateSettings, Waiver
from tunegate.core.errors import ConfigError, Finding, Report
from tunegate.core.shipped import CONFIGS
from tunegate.core.yaml_file import read_yaml
from tunegate.gate.facts import Facts, NotChecked
from tunegate.gate.judge import Gate
from tunegate.gate.suite_files import load_suite
from tunegate.pipeline.report.finding_formats import report_markdown
from tunegate.pipeline.suites import SCHEMAS, load_gate


@pytest.fixture
def gate_of(tmp_path):
    return lambda *expectations, waivers=(): Gate(
        {"training": load_suite(write_suite(tmp_path, *expectations), SCHEMAS)}, SCHEMAS, waivers
    )


def test_a_finding_names_its_row_cause_and_fix(gate_of):
    report = gate_of(rule(subject="step {step}", remedy="Stay under {max_value}.")).judge(steps(1.0, 7.5))
    finding = {"rule": "mine", "severity": "error", "subject": "step 2", "message": "Loss 7.5."}
    assert report.to_dict() == {
        "format": 1,
        "verdict": "blocked",
        "findings": [finding | {"remedy": "Stay under 5."}],
        "not_checked": [],
        "alternatives": [],
    }


def test_editing_only_the_yaml_flips_the_verdict(tmp_path):
    from tunegate.stages.evaluate.job import Evaluation
    from tunegate.stages.evaluate.measure import measure_quality

    facts = measure_quality(Evaluation(rows=9, tokens=90, base_loss=2, tuned_loss=1.8))
    shipped, edited = (CONFIGS / "suites" / "quality.yaml").read_text(), tmp_path / "quality.yaml"

    def judged_by(text):
        edited.write_text(text)
        return load_gate(GateSettings(suites=[edited])).judge(facts)

    stricter = shipped.replace("max_value: 1,", "max_value: 0.8,")
    assert judged_by(shipped).verdict == "pass"
    assert judged_by(stricter).verdict == "blocked"
    softened = judged_by(stricter.replace("severity: critical", "severity: warning"))
    assert (softened.verdict, rules(softened, "warning")) == ("pass", {"quality.loss-falls"})


def test_a_users_rule_is_added_to_the_shipped_ones(tmp_path, gate):
    extended = load_gate(GateSettings(suites=[write_suite(tmp_path, rule())])).suites["training"]
    assert [r.name for r in extended.expectations] == [r.name for r in gate.suites["training"].expectations] + ["mine"]
    assert extended.digest != gate.suites["training"].digest


@pytest.mark.parametrize("name", SCHEMAS)
def test_great_expectations_loads_a_shipped_suite_whole(name):
    raw = read_yaml(CONFIGS / "suites" / f"{name}.yaml")
    assert len(gx.ExpectationSuite(**raw).expectations) == len(raw["expectations"])


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_shipped_suite_passes_the_checks_on_a_users(gate, name):
    assert load_suite(CONFIGS / "suites" / f"{name}.yaml", SCHEMAS) == gate.suites[name]


def test_no_table_holds_a_verdict():
    columns = [row.__annotations__ for schema in SCHEMAS.values() for row in schema.tables.values()]
    assert len(columns) > 20
    assert not [name for table in columns for name, kind in table.items() if kind is bool]


REFUSED_ON_LOADING = {
    "misspelt type": ([rule(type="expect_column_values_to_be_betwen")], f"Did you mean '{BETWEEN}'"),
    "misspelt severity": ([rule(severity="critcal")], "Did you mean 'critical'"),
    "empty suite": ([], "at least 1 item"),
    "misspelt kwarg": ([rule(kwargs={"column": "loss", "max_valu": 1})], "Did you mean 'max_value'"),
    "missing kwarg": ([rule(kwargs={"max_value": 1})], "column field required"),
    "missing parameter": ([rule(kwargs={"column": "loss", "max_value": {"$PARAMETER": "top"}})], "$PARAMETER"),
    "missing column": ([rule(kwargs={"column": "los", "max_value": 1}, severity="info")], "Did you mean 'loss'"),
    "missing table": ([rule(table="step")], "Did you mean 'steps'"),
    "condition on no column": (
        [rule(kwargs={"column": "loss", "max_value": 1, "row_condition": where("stp", ">", 0)}, may_be_empty=True)],
        "Did you mean 'step'",
    ),
    "condition as code": ([rule(kwargs={"column": "loss", "max_value": 1, "row_condition": "step>1"})], "comparisons"),
    "conditions that are no list": (
        [rule(kwargs={"column": "loss", "max_value": 1, "row_condition": {"type": "and", "conditions": 5}})],
        "comparisons",
    ),
    "applies to nothing known": ([rule(applies_when={"rank": 2})], "Did you mean 'ranks'"),
    "misspelt placeholder": ([rule(message="{los}")], "Did you mean 'loss'"),
    "no bound": ([rule("expect_column_max_to_be_between", {"column": "loss"})], "can never fail"),
    "mostly zero": ([rule(kwargs={"column": "loss", "max_value": 1, "mostly": 0})], "can never fail"),
    "empty set": ([rule("expect_column_values_to_not_be_in_set", {"column": "loss", "value_set": []})], "empty list"),
    "hidden errors": ([rule(kwargs={"column": "loss", "max_value": 1, "catch_exceptions": True})], "no such argument"),
    "no type list": (
        [rule("expect_column_values_to_be_in_type_list", {"column": "loss", "type_list": None})],
        "no value",
    ),
    "a condition that never holds": ([rule(applies_when={"ranks": "two"})], "never 'two'"),
    "one name twice": ([rule(), rule()], "2 expectations"),
}


@pytest.mark.parametrize(("expectations", "said"), REFUSED_ON_LOADING.values(), ids=REFUSED_ON_LOADING)
def test_a_suite_that_could_pass_vacuously_is_refused(tmp_path, expectations, said):
    path = write_suite(tmp_path, *expectations)
    with pytest.raises(ConfigError) as refusal:
        load_suite(path, SCHEMAS)
    assert said in str(refusal.value)
    assert str(path) in str(refusal.value)


def test_a_misspelt_choice_in_a_condition_is_refused(tmp_path):
    mine = rule(
        kwargs={"column": "size", "max_value": 1}, table="splits", message="Big.", applies_when={"loader": "nativ"}
    )
    with pytest.raises(ConfigError, match="Did you mean 'native'"):
        load_suite(write_suite(tmp_path, mine, name="shards"), SCHEMAS)


def test_a_suite_that_no_stage_runs_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="Did you mean 'training'"):
        load_suite(write_suite(tmp_path, rule(), name="trainig"), SCHEMAS)


LOWER_BOUND = {"column": "loss", "min_value": 0}
BLOCKED_ON_JUDGING = {
    "zero rows, between": (rule(), []),
    "zero rows, not null": (rule("expect_column_values_to_not_be_null", {"column": "loss"}), []),
    "zero rows, unique": (rule("expect_column_values_to_be_unique", {"column": "loss"}), []),
    "condition matches nothing": (rule(kwargs=LOWER_BOUND | {"row_condition": where("step", ">", 9)}), [1.0]),
    "one NaN": (rule(), [1.0, math.nan]),
    "all NaN": (rule(), [math.nan, math.nan]),
    "NaN under max": (rule("expect_column_max_to_be_between", {"column": "loss", "max_value": 5}), [1.0, math.nan]),
    "NaN under mostly": (rule(kwargs=LOWER_BOUND | {"mostly": 0.1}), [1.0, math.nan]),
    "NaN hides its row": (
        rule(kwargs={"column": "step", "min_value": 0, "row_condition": where("loss", ">", 0)}),
        [1.0, math.nan],
    ),
    "no value": (rule(), [1.0, None]),
    "infinity over a lower bound": (rule(kwargs=LOWER_BOUND), [1.0, math.inf]),
    "infinity under an upper bound": (rule(), [-math.inf]),
    "the check raises": (rule(), ["text"]),
}


@pytest.mark.parametrize(("expectation", "losses"), BLOCKED_ON_JUDGING.values(), ids=BLOCKED_ON_JUDGING)
def test_what_could_not_be_judged_blocks_despite_severity_and_waiver(gate_of, expectation, losses):
    gate = gate_of(expectation | {"severity": "info"}, waivers=[Waiver(rule="mine", reason="known")])
    assert rules(gate.judge(steps(*losses)), "error") == {"mine"}


def test_a_table_that_nobody_measured_blocks(gate_of):
    assert gate_of(rule()).judge(Facts("training", {}, {"ranks": 1})).verdict == "blocked"


def test_what_was_not_checked_is_listed_and_does_not_block(gate_of):
    report = gate_of(rule()).judge(Facts("training", {"steps": NotChecked("the loss (no run)")}, {"ranks": 1}))
    assert (report.verdict, report.not_checked, report.rules_judged) == ("pass", ["the loss (no run)"], 0)


def test_a_warning_alone_does_not_block(gate_of):
    report = gate_of(rule(severity="warning")).judge(steps(9.0))
    assert (report.verdict, rules(report, "warning")) == ("pass", {"mine"})


def test_a_rule_may_declare_when_it_applies(gate_of):
    assert gate_of(rule(may_be_empty=True)).judge(steps()).verdict == "pass"
    assert gate_of(rule(may_be_empty=True)).judge(steps(9.0)).verdict == "blocked"
    for condition in ({"at_least": 2}, [2, 4], 2):
        gate = gate_of(rule(applies_when={"ranks": condition}))
        skipped = gate.judge(steps(9.0, ranks=1))
        assert (skipped.verdict, skipped.not_applicable) == ("pass", ["mine"])
        assert gate.judge(steps(9.0, ranks=2)).verdict == "blocked"
        assert gate.judge(steps(ranks=2)).verdict == "blocked"


def test_a_condition_picks_the_failing_rows(gate_of):
    kwargs = {"column": "loss", "max_value": 5, "row_condition": where("step", ">", 2)}
    report = gate_of(rule(kwargs=kwargs)).judge(steps(9.0, math.nan, 1.0, 8.0))
    assert [(finding.subject, finding.message) for finding in report.findings] == [("4", "Loss 8.")]


def test_an_aggregate_reports_what_it_observed(gate_of):
    mean = rule("expect_column_mean_to_be_between", {"column": "loss", "max_value": 1}, message="Mean {observed}.")
    assert [finding.message for finding in gate_of(mean).judge(steps(1.0, 4.0)).findings] == ["Mean 2.5."]


def test_many_failures_are_counted_not_listed(gate_of):
    findings = gate_of(rule()).judge(steps(*[9.0] * 1000)).findings
    assert len(findings) == 5
    assert findings[-1].message.endswith("The same goes for 995 more.")


def test_rows_with_one_cause_share_a_finding_in_its_own_words(gate_of):
    wordings = [{"when": {"loss": {"at_least": 9}}, "remedy": "Start again."}]
    report = gate_of(rule(one_finding_per=["loss"], wordings=wordings)).judge(steps(1.0, *[9.0] * 200, 6.0))
    assert [(f.subject, f.remedy) for f in report.findings] == [("2 and 199 more", "Start again."), ("202", "Mend it.")]


@pytest.mark.parametrize("step", ["last", None])
def test_a_wording_for_large_numbers_is_not_used_for_other_values(gate_of, step):
    gate = gate_of(rule(wordings=[{"when": {"step": {"at_least": 1}}, "remedy": "Start again."}]))
    (finding,) = gate.judge(Facts("training", {"steps": [(step, 9.0)]})).findings
    assert finding.remedy == "Mend it."


def test_errors_come_first_and_then_the_lowest_rank(gate_of):
    gate = gate_of(rule(rule="a", severity="warning", rank=1), rule(rule="b"), rule(rule="c", rank=2))
    assert [finding.rule for finding in gate.judge(steps(9.0)).findings] == ["c", "b", "a"]


def test_cases_judged_together_get_the_verdicts_that_each_gets_alone(gate_of):
    expectations = [
        rule(rule="each"),
        rule(rule="late", kwargs={"column": "loss", "max_value": 2, "row_condition": where("step", ">", 1)}),
        rule("expect_column_mean_to_be_between", {"column": "loss", "max_value": 3}, rule="mean"),
        rule("expect_column_values_to_be_unique", {"column": "loss"}, rule="unique"),
        rule(kwargs={"column": "loss", "max_value": 2, "mostly": 0.5}, rule="mostly", applies_when={"ranks": 2}),
    ]
    random = Random(0)
    cases = [steps(*random.choices([1.0, 2.0, 4.0, 9.0], k=random.randint(0, 3)), ranks=1 + n % 2) for n in range(16)]
    alone = [rules(gate_of(*expectations).judge(case), "error") for case in cases]
    gate = gate_of(*expectations)
    known = {}
    assert [gate.blocking_rules([case], known) for case in cases] == alone
    assert set().union(*alone) == {"each", "late", "mean", "unique", "mostly"}
    assert set() in alone


def test_a_waiver_lifts_one_rule_and_shows_its_reason(gate_of):
    waivers = [Waiver(rule="mine", reason="a known spike")]
    (finding,) = gate_of(rule(), waivers=waivers).judge(steps(9.0)).findings
    assert (finding.severity, finding.message) == ("warning", "Loss 9. (Waived: a known spike)")
    assert rules(gate_of(rule(), rule(rule="other"), waivers=waivers).judge(steps(9.0)), "error") == {"other"}


def test_a_waiver_must_name_a_rule():
    with pytest.raises(ConfigError, match=r"Did you mean 'smoke\.stops'"):
        load_gate(GateSettings(waivers=[Waiver(rule="smoke.stop", reason="x")]))


def test_threads_get_their_own_verdicts(gate_of):
    gate, losses = gate_of(rule()), [1.0, 9.0] * 12
    with ThreadPoolExecutor(8) as pool:
        verdicts = list(pool.map(lambda loss: gate.judge(steps(loss)).verdict, losses))
    assert verdicts == ["pass", "blocked"] * 12


def test_model_output_stays_text_in_markdown():
    from markdown_it import MarkdownIt

    hostile = "<script>x</script> | ![a](http://h/a) **b** _c_ `d`\n# e lm_head"
    markdown = report_markdown("smoke", Report(findings=[Finding(rule="r", subject="s", message=hostile, remedy="f")]))
    page = MarkdownIt("commonmark").enable("table").render(markdown)
    assert "<td>&lt;script&gt;x&lt;/script&gt; | ![a](http://h/a) **b** _c_ `d` # e lm_head</td>" in page


@pytest.mark.parametrize(
    ("column", "value", "words"),
    [("kind", "rows", "Did you mean 'row'"), ("kind", ["row", "Reasoning"], "'reasoning'"), ("key", 7, "in quotes")],
)
def test_a_condition_that_could_never_hold_is_refused(tmp_path, column, value, words):
    operator = "IN" if isinstance(value, list) else "=="
    condition = {"type": "comparison", "column": {"name": column}, "operator": operator, "parameter": value}
    meta = {"rule": "mine", "table": "left_out", "may_be_empty": True, "message": "No.", "remedy": "Mend it."}
    values = value if operator == "IN" else [value]
    for kwargs in ({"value_set": ["a"], "row_condition": condition}, {"column": column, "value_set": values}):
        rule = {"type": "expect_column_values_to_not_be_in_set", "kwargs": {"column": "key"} | kwargs, "meta": meta}
        (tmp_path / "mine.yaml").write_text(json.dumps({"name": "data", "expectations": [rule]}))
        with pytest.raises(ConfigError, match=words):
            load_suite(tmp_path / "mine.yaml", SCHEMAS)
