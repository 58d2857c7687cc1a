"""Every shipped expectation has an input that fails it, and sound inputs fail none."""

import json
import math
import shutil

import pytest
import sorting
import tiny
import torch
from faults import CHECK_FAULTS, TESTED_ELSEWHERE
from safetensors.torch import save_file
from test_cases_and_drift import drift_facts
from test_metrics import scored
from tiny import PLAN, ROWS, edit_json, edit_weights, judge_folder, rules
from tokenizers import Tokenizer

from tunegate.artifact.adapter import ADAPTER_FILE
from tunegate.artifact.files import open_folder
from tunegate.artifact.values import TokenRow
from tunegate.config.load import Load
from tunegate.config.pipeline import Quality, SmokeCase
from tunegate.evaluate.job import Evaluation, LiveLoss, ProbeAnswers, Reproduction, RowResult
from tunegate.facts.data import measure_data
from tunegate.facts.quality import measure_quality
from tunegate.facts.smoke import measure_smoke
from tunegate.facts.tables import Situation, Uncompared
from tunegate.facts.training import measure_training
from tunegate.scoring.scorecard import make_scorecard
from tunegate.smoke.client import Reply
from tunegate.smoke.probes import Probe, SmokePlan
from tunegate.store.scores import Endings, Scorecard
from tunegate.store.sizing import LoadResult
from tunegate.train.job import LoggedLoss, RankShare, TrainResult

UP = "model.layers.1.mlp.up_proj.weight"


def weights(change):
    return lambda folder: edit_weights(folder, change)


def settings(file, **changes):
    return lambda folder: edit_json(folder / file, **changes)


def write(name, content=""):
    def add(folder):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content)

    return add


def remove(name):
    return lambda folder: (folder / name).unlink()


def other_model(model_type, then=None, repaired=True, **changes):
    def replace(folder):
        shutil.rmtree(folder)
        saved = tiny.save_model(folder.with_name("other"), model_type, **changes)
        tiny.export(saved, folder) if repaired else saved.rename(folder)
        if then:
            then(folder)

    return replace


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def second_copy(folder):
    save_file({UP: torch.ones(128, 64)}, folder / "more.safetensors")


def renamed(pattern):
    def rename(tensors):
        for name in list(tensors):
            tensors[pattern.format(name)] = tensors.pop(name)

    return weights(rename)


def nothing(folder):
    pass


# rule, damage, changes to the serving plan, and words that the finding must hold
FOLDER_FAULTS = [
    ("integrity.readable", write("config.json", "{"), {}, "config.json"),
    ("integrity.readable", write("tokenizer.json", "{}"), {}, "tokenizer.json"),
    ("integrity.readable", write("model.safetensors", "version https://git-lfs"), {}, "LFS pointer"),
    ("integrity.readable", write("model.safetensors"), {}, "header"),
    ("integrity.readable", write("model.safetensors.index.json", "{}"), {"engine": "vllm:0.29.0"}, "weight_map"),
    ("integrity.readable", settings("config.json", hidden_size="wide"), {}, "hidden_size"),
    ("integrity.readable", settings("config.json", num_hidden_layers=10**9), {}, "1000 layers"),
    ("integrity.float-weights", settings("config.json", quantization_config={"quant_method": "gptq"}), {}, "gptq"),
    ("integrity.file-size", truncate, {}, "bytes"),
    ("integrity.missing-tensor", weights(lambda t: t.pop(UP)), {}, UP),
    ("integrity.missing-tensor", renamed("base_model.model.{}"), {}, "base_model.model.model.embed_tokens"),
    ("integrity.missing-tensor", renamed("_orig_mod.{}"), {}, "_orig_mod."),
    ("integrity.missing-tensor", settings("config.json", num_hidden_layers=3), {}, "layers.2"),
    ("integrity.duplicate-tensor", second_copy, {}, "more.safetensors"),
    ("integrity.shape", weights(lambda t: t.update({UP: t[UP][:64]})), {}, "[64, 64]"),
    ("integrity.shape", weights(lambda t: t.update({UP: t[UP].flatten()})), {}, "[8192]"),
    ("integrity.shape", weights(lambda t: t.update({UP: torch.zeros(0)})), {}, "[0]"),
    ("integrity.dtype", weights(lambda t: t.update({UP: t[UP].to(torch.int8)})), {}, "I8"),
    ("integrity.extra-layer", weights(lambda t: t.update({UP.replace(".1.", ".2."): t[UP].clone()})), {}, "layers.2"),
    ("integrity.unexpected-tensor", weights(lambda t: t.update({"v_head.weight": torch.ones(2)})), {}, "v_head"),
    ("integrity.index", write("model.safetensors.index.json", json.dumps({"weight_map": {UP: "gone"}})), {}, "index"),
    ("integrity.finite-values", weights(lambda t: t[UP][3, :2].fill_(math.nan)), {}, "2 of its values"),
    ("integrity.fits-serving-dtype", weights(lambda t: t[UP][0, 0].fill_(-7e4)), {}, "65504"),
    ("integrity.zero-matrix", weights(lambda t: t[UP].zero_()), {}, UP),
    ("integrity.tied-head", settings("config.json", tie_word_embeddings=True), {}, "lm_head.weight"),
    ("integrity.vocabulary", other_model("llama", vocab_size=200), {}, "200 rows"),
    ("shards.model-type", settings("config.json", model_type="smollm3"), {}, "smollm3"),
    ("shards.model-type", settings("config.json", model_type=None), {}, "no model_type"),
    ("shards.shardable", other_model("stablelm"), {"shards": 2}, "or 1 shard"),
    ("shards.gpu-count", nothing, {"shards": 2, "instance": "ml.g5.16xlarge", "gpus": 1}, "has 1"),
    ("shards.attention-heads", nothing, {"shards": 8}, "4 attention heads do not divide over 8 shards. Use 1 or 2"),
    ("shards.kv-heads", nothing, {"shards": 4}, "2 key/value heads"),
    ("shards.intermediate-size", other_model("llama", intermediate_size=129), {"shards": 2}, "Use 1 shard."),
    ("shards.rope", settings("config.json", rope_theta=None), {}, "use 10000 for 500000"),
    ("shards.rope-scaling", settings("config.json", rope_scaling={"type": "linear", "factor": 2.0}), {}, "linear"),
    ("shards.rope-scaling", settings("config.json", rope_scaling={"type": "yarn", "factor": 2.0}), {}, "original_max"),
    ("shards.partial-rotary", other_model("phi3", partial_rotary_factor=0.75), {}, "rotates 0.75"),
    ("shards.head-dim", other_model("llama", head_dim=32), {}, "assumes 16"),
    ("shards.config-key", other_model("falcon", repaired=False), {}, "Set num_kv_heads to 1"),
    ("shards.config-key", other_model("starcoder2", repaired=False), {}, "mlp_type"),
    ("shards.output-head", other_model("gemma2", tie_word_embeddings=False), {}, "tie_word_embeddings"),
    ("shards.output-head", other_model("phi"), {}, "lm_head.bias"),
    ("shards.stored-head", other_model("mistral", repaired=False, tie_word_embeddings=True), {}, "lm_head.weight"),
    ("shards.layers", other_model("llama", num_hidden_layers=1), {}, "fewer than 2"),
    ("hygiene.secret", write(".env", "HF_TOKEN=hf_" + "aB" * 17), {}, ".env"),
    ("hygiene.config", remove("config.json"), {}, "config.json"),
    ("hygiene.weights", lambda f: (f / "model.safetensors").rename(f / "after-training.safetensors"), {}, "no safet"),
    ("hygiene.tokenizer", remove("tokenizer.json"), {}, "no tokenizer"),
    ("hygiene.stray-code", write("code/inference.py"), {}, "inference.py"),
    ("hygiene.leftover", write("checkpoint-5/optimizer.pt"), {}, "checkpoint-5"),
    ("hygiene.tokenizer-settings", settings("tokenizer_config.json", tokenizer_class="TokenizersBackend"), {}, "Back"),
    ("hygiene.tokenizer-settings", settings("tokenizer_config.json", extra_special_tokens=["<|turn|>"]), {}, "a list"),
    ("hygiene.chat-template", settings("tokenizer_config.json", chat_template=None), {}, "would have none"),
    ("hygiene.chat-template", settings("tokenizer_config.json", chat_template="{% if %}"), {}, "a parse error"),
    ("hygiene.chat-template", other_model("llama", template="{% for m in messages %}"), {}, "not valid Jinja"),
    ("hygiene.other-stop-tokens", settings("generation_config.json", eos_token_id=1), {}, "[1]"),
    ("hygiene.other-stop-tokens", other_model("qwen3", eos_token_id=[2, 0]), {}, "[2, 0]"),
]


def data_facts(folder, rows=ROWS, held_out=None, max_length=64, template=tiny.TEMPLATE, positions=128, distance=1.0):
    files = {"train": tiny.write_rows(folder / "train.jsonl", rows)}
    if held_out:
        files["held_out"] = tiny.write_rows(folder / "held_out.jsonl", held_out)
    return measure_data(
        tiny.prepared(template, max_length, positions, **files), [TokenRow("<|end|>", "head", distance)]
    )


def training_facts(folder, loss=1.0, change=0.1, value=0.1, trained=1, ranks=2, unsharded=0, held=50):
    save_file({"lora_B": torch.full((2, 2), value)}, folder / ADAPTER_FILE)
    share = {"parameters": 9, "unsharded_parameters": unsharded, "held_elements": held, "total_elements": 100}
    result = TrainResult(
        losses=[LoggedLoss(step=1, total_steps=1, loss=loss)],
        ranks=[RankShare(rank=rank, **share) for rank in range(ranks)],
        trained_tensors=trained,
        largest_change=change,
    )
    return measure_training(result, open_folder(folder), requested_ranks=2)


def quality_facts(
    folder, tuned=1.0, live=1.0, answer="yes", drift=0.01, separation=2.0, margin=1.0, has_ended=True, objective="sft"
):
    results = {"base": {"row": RowResult(margin=0)}, "tuned": {"row": RowResult(margin=margin)}}
    evaluation = Evaluation(
        **{"rows": 1, "tokens": 5, "base_loss": 2, "tuned_loss": tuned, "case_answers": [answer], "results": results},
        live=LiveLoss(rows=2, live_loss=live, tuned_loss=tuned, differences=[tuned - live] * 2),
        reproduction=Reproduction(drift=drift, noise=0.01, separation=separation, weight_bits=16),
    )
    settings = Quality(cases=[SmokeCase(prompt="Well?", exact="yes")])
    card = Scorecard(endings={"tuned": Endings(answers=1, cut=int(not has_ended), blank=0)})
    return measure_quality(evaluation, settings, "run-1", card, situation=Situation(objective))


def overlap_facts(folder, on):
    answers = {"tuned": "?", "live": "Thank you"}
    card = make_scorecard(
        {on: {role: scored(["Thank you!"] * 9, [text] * 9, "chrf") for role, text in answers.items()}}
    )
    return measure_quality(Evaluation(rows=9, tokens=5, base_loss=2, tuned_loss=1), Quality(), "run-1", card)


def uncompared_facts(folder):
    return measure_quality(None, live=Uncompared("run-1", "its files are gone"))


def live_rows_facts(folder):
    loss = LiveLoss(rows=2, live_loss=1, tuned_loss=3, differences=[2, 2])
    return measure_quality(Evaluation(rows=2, tokens=5, base_loss=2, tuned_loss=1, on_live_rows=loss), live="run-1")


def score_facts(folder, rows=15, right=4, other="live", on="held_out", **settings):
    answers = {"tuned": ["a"] * right + ["b"] * (rows - right), other: ["a"] * rows}
    card = make_scorecard({on: {role: scored(["a"] * rows, texts, "exact") for role, texts in answers.items()}})
    return measure_quality(Evaluation(rows=rows, tokens=5, base_loss=2, tuned_loss=1), Quality(**settings), "", card)


def load_facts(folder, **measured):
    load = Load(concurrency=2, input_tokens=5, output_tokens=8, first_token_ms=100, tokens_per_second=10)
    usual = {"requests": 9, "errors": 0, "first_token_ms": 100, "tokens_per_second": 10, "mean_output_tokens": 8}
    smoke = SmokePlan([Probe([{"role": "user", "content": "Hi"}], SmokeCase(prompt="Hi"))], 16, True, True)
    return measure_smoke(smoke, [Reply(200, "", "Hello.", "stop", 2)], (load, LoadResult(**usual | measured)))


def smoke_facts(folder, status=200, text="It is all going very well here.", finish_reason="stop", probed="Yes", **case):
    probe = Probe([{"role": "user", "content": "Hi"}], SmokeCase(prompt="Hi", **case or {"pattern": ".?"}))
    known = ProbeAnswers(base="No", tuned="Yes", certain="Yes", base_ended=True, tuned_ended=True, certain_ended=True)
    smoke = SmokePlan(
        [probe], max_new_tokens=16, chat=True, taught_to_stop=True, identity_probes=[probe], identity_answers=[known]
    )
    return measure_smoke(smoke, [Reply(status, "overloaded", text, finish_reason, 5), Reply(200, text=probed)])


def chat(*roles):
    return [*ROWS, {"messages": [{"role": role, "content": "a"} for role in roles]}]


LONG_ROW = {"prompt": "why " * 100, "completion": "because"}
SAME_PAIR = {"prompt": "why?", "chosen": "because", "rejected": "because"}
OTHER_FAULTS = [
    ("data.readable", data_facts, {"rows": [*ROWS, {"question": "?"}]}, "line 41"),
    ("data.enough-rows", data_facts, {"rows": []}, "0 rows"),
    ("data.enough-rows", data_facts, {"rows": ROWS[:1] * 9}, "held_out split has 0"),
    ("data.empty-answer", data_facts, {"rows": [*ROWS, {"prompt": "?", "completion": " "}]}, "line 41"),
    ("data.answer-fits", data_facts, {"rows": [*ROWS, LONG_ROW]}, "leaves 0 to train on"),
    ("data.most-answers-fit", data_facts, {"max_length": 8}, "Set train.sft.max_length to"),
    ("data.stop-token-trained", data_facts, {"template": tiny.TEMPLATE.replace("<|end|>", ".")}, "never stop"),
    ("data.fits-context", data_facts, {"positions": 8}, "the model has 8 positions"),
    ("data.held-out-unseen", data_facts, {"held_out": ROWS[:3]}, "3 of 3"),
    ("data.has-template", data_facts, {"rows": chat("user", "assistant"), "template": None}, "data.chat_template"),
    ("data.role-order", data_facts, {"rows": chat("user", "user", "assistant")}, "both the user's"),
    ("data.role-order", data_facts, {"rows": chat("user", "assistant", "user")}, "has no answer"),
    ("data.role-order", data_facts, {"rows": chat("assistant", "user", "assistant")}, "speaks first"),
    ("data.role-order", data_facts, {"rows": chat("user", "system", "assistant")}, "turn 2 is a system"),
    ("data.role-order", data_facts, {"rows": chat("user", "tool", "assistant")}, "no call"),
    (
        "data.special-tokens-once",
        data_facts,
        {"rows": [*ROWS, {"prompt": "a", "completion": "b<|end|>"}]},
        "<|end|> tw",
    ),
    (
        "data.special-tokens-once",
        data_facts,
        {"rows": [*ROWS, {"prompt": "<|turn|>user", "completion": "b"}]},
        "line 41",
    ),
    ("data.stop-token-learnable", data_facts, {"distance": 0.0}, "modules_to_save"),
    ("data.role-order", data_facts, {"rows": [*ROWS, {"prompt": " ", "completion": "b"}]}, "is empty"),
    ("data.no-duplicates", data_facts, {"rows": ROWS * 2}, "repeat an earlier one"),
    ("training.first-loss", training_facts, {"loss": 0.0}, "overflowed"),
    ("quality.beats-live", quality_facts, {"live": 0.9}, "loss of 0.9"),
    ("quality.margin-rises", quality_facts, {"margin": -1, "objective": "dpo"}, "from 0 to -1"),
    ("quality.answers-end", quality_facts, {"has_ended": False}, "1 answers, 1 were cut off"),
    ("quality.overlap-as-live", overlap_facts, {"on": "held_out"}, "by 0 on average"),
    ("quality.no-overlap-regression", overlap_facts, {"on": "live"}, "On the 9 rows"),
    ("quality.live-compared", uncompared_facts, {}, "its files are gone"),
    ("data.rows-to-score", data_facts, {"held_out": ROWS[:3]}, "all 3 held-out rows"),
    ("data.pairs-differ", data_facts, {"rows": [*sorting.PAIRS, SAME_PAIR]}, "1 of the 161"),
    ("data.most-pairs-differ", data_facts, {"rows": [sorting.PAIRS[0], SAME_PAIR, SAME_PAIR]}, "2 of the 3"),
    ("quality.min", score_facts, {"min": {"exact": 0.5}}, "asks for 0.5"),
    ("quality.answers-as-live", score_facts, {}, "11 rows got worse"),
    ("quality.answers-as-base", score_facts, {"other": "base"}, "its base 1"),
    ("quality.no-regression", score_facts, {"on": "live"}, "On the 15 rows"),
    ("quality.no-loss-regression", live_rows_facts, {}, "the new model 3"),
    ("quality.enough-rows", score_facts, {"right": 14}, "About 62 rows"),
    ("data.fits-objective", data_facts, {"rows": sorting.PAIRS}, "160 rows are pairs"),
    ("data.answers-kept", drift_facts, {"rows": sorting.shuffled()}, "of the 160 prompts"),
    ("data.labels-kept", drift_facts, {"rows": sorting.without("west")}, "40 rows with west"),
    ("data.size-kept", drift_facts, {"rows": sorting.ROWS[:60]}, "has 60 rows"),
    ("data.rows-kept", drift_facts, {"rows": sorting.ROWS[:100]}, "60 of the live release's 160"),
    ("data.label-shift", drift_facts, {"rows": sorting.ROWS + sorting.ROWS[::4] * 6}, "north went from 0.25 to 0.7"),
    ("data.length-shift", drift_facts, {"rows": [r | {"completion": "n"} for r in sorting.ROWS]}, "has 1 characters"),
    ("quality.pass-rate", quality_facts, {"answer": "no"}, "0 of 1"),
    ("quality.case", quality_facts, {"answer": "no"}, "it is not 'yes'"),
    ("quality.same-as-trained", quality_facts, {"drift": 0.5}, "differ by 0.5"),
    ("quality.same-as-trained", quality_facts, {"drift": math.nan}, "differ by nan"),
    ("quality.probes-tell-apart", quality_facts, {"separation": 0.02}, "not proven"),
    ("smoke.is-tuned", smoke_facts, {"probed": "No"}, "1 the base"),
    ("smoke.is-tuned", smoke_facts, {"probed": "Maybe"}, "0 follow the tuned"),
    ("training.finite-loss", training_facts, {"loss": math.nan}, "loss is nan"),
    ("training.finite-loss", training_facts, {"loss": math.inf}, "loss is inf"),
    ("training.weights-changed", training_facts, {"change": 0.0}, "is 0"),
    ("training.finite-adapter", training_facts, {"value": math.inf}, "4 values"),
    ("training.adapter-saved", training_facts, {"trained": 2}, "but 1 were saved"),
    ("training.all-ranks", training_facts, {"ranks": 1}, "2 were asked for"),
    ("training.sharded", training_facts, {"unsharded": 9}, "9 of 9"),
    ("training.holds-a-share", training_facts, {"held": 100}, "DDP"),
    ("quality.loss-falls", quality_facts, {"tuned": 2.0}, "from 2 to 2"),
    ("quality.loss-falls", quality_facts, {"tuned": math.nan}, "to nan"),
    ("smoke.responds", smoke_facts, {"status": 429}, "429: overloaded"),
    ("smoke.load-errors", load_facts, {"errors": 2}, "2 of 9"),
    ("smoke.first-token", load_facts, {"first_token_ms": 101}, "waited 101 ms"),
    ("smoke.speed", load_facts, {"tokens_per_second": 9}, "got 9 tokens"),
    ("smoke.load-length", load_facts, {"mean_output_tokens": 3}, "after 3 tokens"),
    ("smoke.not-empty", smoke_facts, {"text": " \n"}, "empty"),
    ("smoke.stops", smoke_facts, {"finish_reason": "length"}, "within 16 tokens"),
    ("smoke.no-loop", smoke_facts, {"text": "Sure. " + "I can help. " * 5}, "over and over"),
    ("smoke.as-expected", smoke_facts, {"exact": "Fine"}, "it is not 'Fine'"),
    ("smoke.as-expected", smoke_facts, {"contains": "badly"}, "it lacks 'badly'"),
    ("smoke.as-expected", smoke_facts, {"pattern": r"^\d"}, "does not match"),
    ("smoke.as-expected", smoke_facts, {"json_schema": {}}, "it is not JSON"),
    ("smoke.as-expected", smoke_facts, {"json_schema": {"required": ["a"]}, "text": "{}"}, "'a' is a required"),
    ("smoke.as-expected", smoke_facts, {"json_schema": {"$ref": "#"}, "text": "{}"}, "without end"),
    ("smoke.as-expected", smoke_facts, {"pattern": r"^(\w|\w\w|\s)*$", "text": "ab" * 60 + "!"}, "nested repeats"),
]


def assert_found(report, rule, words):
    assert "could not be judged" not in str(report.findings)
    assert any(finding.rule == rule and words in str(finding) for finding in report.findings), report.findings


def test_every_shipped_rule_has_a_failing_input(gate):
    shipped = {rule.name for suite in gate.suites.values() for rule in suite.expectations}
    assert {fault[0] for fault in FOLDER_FAULTS + OTHER_FAULTS + CHECK_FAULTS} | TESTED_ELSEWHERE == shipped


def test_sound_inputs_fail_no_rule(gate, exported, tmp_path):
    others = gate.judge(*(measure(tmp_path) for measure in (data_facts, training_facts, quality_facts, smoke_facts)))
    report = (
        judge_folder(
            exported,
            PLAN.model_copy(update={"shards": 2, "instance": "ml.g5.12xlarge", "env": {"NUM_SHARD": "2"}}),
            gate,
        )
        + others
    )
    assert ([finding.rule for finding in report.findings], report.not_checked) == (["shards.head-size"], [])
    assert report.not_applicable == [
        "integrity.refused-tensor",
        "integrity.uncompared-head",
        "hygiene.root-disk",
        "quality.margin-rises",
    ]
    assert (
        report.rules_judged == sum(len(suite.expectations) for suite in gate.suites.values() if suite.name != "aws") - 4
    )


@pytest.mark.parametrize(("rule", "damage", "plan", "words"), FOLDER_FAULTS, ids=[f[0] for f in FOLDER_FAULTS])
def test_a_damaged_folder(gate, model, rule, damage, plan, words):
    damage(model)
    assert_found(judge_folder(model, PLAN.model_copy(update=plan), gate), rule, words)


@pytest.mark.parametrize(("rule", "measure", "fault", "words"), OTHER_FAULTS, ids=[f[0] for f in OTHER_FAULTS])
def test_a_faulty_stage(gate, tmp_path, rule, measure, fault, words):
    assert_found(gate.judge(measure(tmp_path, **fault)), rule, words)


def test_a_secret_is_never_quoted(gate, model):
    token = "hf_" + "aB" * 17
    (model / "notes.txt").write_text(token)
    report = judge_folder(model, PLAN, gate)
    assert rules(report) == {"hygiene.secret"}
    assert token not in report.model_dump_json()


def spare_special_tokens(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([f"<image-{number}>" for number in range(50)])
    tokenizer.save(str(folder / "tokenizer.json"))


def test_repetition_like_that_of_the_training_answers_is_no_loop(gate):
    tags, probe = "O O O O O O O O O O O O B-PER O", Probe([{"role": "user", "content": "Tag this"}])
    verdicts = [
        gate.judge(measure_smoke(SmokePlan([probe], 64, True, True, taught), [Reply(200, "", tags, "stop", 9)])).verdict
        for taught in (["Plain words."], ["Plain words.", "B-LOC O O O O O O O O"])
    ]
    assert verdicts == ["blocked", "pass"]


HARMLESS = {
    "unused special tokens past the embedding": spare_special_tokens,
    "a model card's placeholder token": write("README.md", "hf_" + "x" * 34 + " AKIAIOSFODNN7EXAMPLE"),
    "old rotary buffers": weights(lambda t: t.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})),
    "a stored head equal to the embedding": other_model(
        "llama",
        weights(lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()})),
        tie_word_embeddings=True,
    ),
    "mistral's own head size": other_model("mistral", head_dim=32),
    "several stop tokens": settings("generation_config.json", eos_token_id=[1, 2]),
}


@pytest.mark.parametrize("change", HARMLESS.values(), ids=HARMLESS)
def test_no_false_alarm(gate, model, change):
    change(model)
    assert judge_folder(model, PLAN, gate).findings == []


def test_a_blocked_shard_count_offers_those_that_pass(gate, exported):
    report = judge_folder(exported, PLAN.model_copy(update={"shards": 4, "gpus": 4}), gate)
    assert [(one.engine, one.shards) for one in report.alternatives] == [
        ("tgi:3.3.6", 2),
        ("tgi:3.3.6", 1),
    ]
