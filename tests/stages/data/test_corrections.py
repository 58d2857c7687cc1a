"""`data.corrections`, and the finding for answers that conflict without it."""

from pathlib import Path

import pytest

from support.models import sorting, tiny
from tunegate.pipeline.backend_choice import load_pipeline
from tunegate.pipeline.plan.planning import make_plan
from tunegate.stages.data.corrections import Corrections
from tunegate.stages.data.measure import measure_data
from tunegate.stages.data.read.forms import to_row

FIXED = [row | {"completion": "centre"} for row in sorting.ROWS[:60]]
NEW = [{"prompt": f"new unit {number}", "completion": "centre"} for number in range(60)]


def prepared(rows=sorting.ROWS, **files):
    paths = {name: tiny.write_rows(Path(f"{name}.jsonl").absolute(), own) for name, own in files.items()}
    return tiny.prepared(train=tiny.write_rows(Path("rows.jsonl").absolute(), rows), **paths)


def test_corrections_give_the_data_of_a_corrected_file():
    corrected = prepared([*sorting.ROWS, sorting.ROWS[0]], corrections=[sorting.ROWS[1] | {"completion": "x"}, *FIXED])
    assert corrected.digest == prepared([*FIXED, *sorting.ROWS[60:]]).digest


def test_a_new_prompt_is_always_trained_on_and_a_held_out_one_never():
    plain, added = prepared(), prepared(corrections=NEW)
    assert (len(added.train), added.held_out.contents) == (len(plain.train) + 60, plain.held_out.contents)

    apart = prepared(sorting.ROWS[20:], held_out=sorting.ROWS[:20], corrections=[*FIXED, *NEW])
    assert (len(apart.train), len(apart.held_out.sample)) == (140 + 60, 20)
    assert {row.messages[-1]["content"] for row in apart.held_out.sample} == {"centre"}
    assert (added.held_out_corrections, apart.held_out_corrections, len(apart.added_prompts)) == (0, 20, 60)


def test_the_plan_says_what_became_of_the_corrections(base, tmp_path):
    path = sorting.write_pipeline(tmp_path, base, sorting.ROWS[20:])
    tiny.write_rows(tmp_path / "test.jsonl", sorting.ROWS[:20])
    tiny.write_rows(tmp_path / "fixes.jsonl", [*FIXED[17:22], *NEW[:4], NEW[4] | {"label": False}])
    plan = make_plan(load_pipeline(path, ["data.held_out=test.jsonl", "data.corrections=fixes.jsonl"]), path)
    assert any("9 in all, 4 with a new prompt, 3 of held-out rows" in line for line in plan.summary)
    assert not any("skipped" in line for line in plan.summary)
    assert "remove that key" in next(each for each in plan.report.findings if each.rule == "data.left-out").remedy


def test_a_correction_is_no_sign_of_bad_data_and_a_conflict_is_named(gate):
    live = ("earlier", prepared().profile)
    assert "data.answers-kept" in tiny.rules(
        gate.judge(measure_data(prepared([*FIXED, *sorting.ROWS[60:]]), live=live))
    )
    assert "data.answers-kept" not in tiny.rules(gate.judge(measure_data(prepared(corrections=FIXED), live=live)))

    (finding,) = gate.judge(measure_data(prepared([*sorting.ROWS, *FIXED[2:5]]))).findings
    assert (finding.rule, finding.subject[-8:]) == ("data.one-answer", "line 161")
    assert "line 3 and another answer" in finding.message
    assert "3 prompts" in finding.message


def test_the_live_releases_own_rows_are_corrected_too(base, tmp_path):
    path = sorting.write_pipeline(tmp_path, base)
    tiny.run_stages(path)
    tiny.write_rows(tmp_path / "fixes.jsonl", [row | {"completion": "centre"} for row in sorting.ROWS[::4]])
    waived = "gate.waivers=[{rule: data.labels-kept, reason: One team has a new name.}]"
    card = tiny.run_stages(path, "data.corrections=fixes.jsonl", waived).record.scorecard
    (label,) = (line for line in card.lines if line.score == "label")
    assert label.figures["tuned"].value > 0.9 > label.figures["live"].value


def turns(*texts):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


def test_a_correction_reaches_an_earlier_turn_and_no_row_with_other_calls():
    def calling(city, answer):
        row = turns("go", "", "ok", answer)
        row["messages"][1]["tool_calls"] = [{"name": "find", "arguments": {"city": city}}]
        return row

    rows = [turns("q", "wrong", "more", "b"), calling("Oslo", "cold"), calling("Rome", "cold")]
    corrections = Corrections(to_row("", row) for row in (turns("q", "right"), calling("Rome", "warm")))
    found = [*corrections.applied_to((to_row("", row) for row in rows), used := set()), *corrections.others(used)]
    trained = [[row.messages[turn]["content"] for turn in row.trained_turns] for row in found]
    assert trained == [["b"], ["", "cold"], ["", "warm"], ["right"]]


@pytest.mark.parametrize("fix", [{"body": "unit 0 ###", "team": "centre"}, FIXED[0]])
def test_corrections_may_have_the_datas_columns_or_the_usual_ones(fix):
    rows = [{"body": row["prompt"], "team": row["completion"]} for row in sorting.ROWS]
    files = {"train": rows, "corrections": [fix]}
    paths = {name: tiny.write_rows(Path(f"own-{name}.jsonl").absolute(), own) for name, own in files.items()}
    data = tiny.prepared(**paths, columns={"prompt": "body", "completion": "team"})
    assert (data.unreadable, data.digest) == ([], prepared([FIXED[0], *sorting.ROWS[1:]]).digest)
