"""An engine's older libraries read an exported folder correctly."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from tokenizers import Tokenizer, pre_tokenizers
from transformers import AutoConfig, AutoTokenizer

from support.matrix import with_quick
from support.models import tiny
from support.models.reference import load, logits, relative_error, save_adapter
from support.models.tiny import PLAN, judge_folder, rules
from tunegate import check_model, export_model
from tunegate.engines.catalog import load_engine
from tunegate.model.storage.digest import folder_digest
from tunegate.stages.check.subject import Subject
from tunegate.stages.check.validation import Validation
from tunegate.stages.export import job
from tunegate.stages.export.plan import Source, Tuning, forecast_export

LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "llama": ("llama", {}),
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "llama-sharded": ("llama", {"max_shard_size": "100KB"}),
    "llama3-rope": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}}),
    "mistral-tied": ("mistral", {"tie_word_embeddings": True}),
    "mixtral": ("mixtral", {"num_local_experts": 2}),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "gemma": ("gemma", {"head_dim": 32}),
    "gemma2": ("gemma2", {"head_dim": 32}),
    "gemma3": ("gemma3_text", {"head_dim": 32, "sliding_window_pattern": 2}),
    "phi3": ("phi3", {}),
    "granite": ("granite", {}),
    "starcoder2": ("starcoder2", {}),
    "gpt_neox": ("gpt_neox", {"rope_parameters": {"rope_theta": 5e4, "partial_rotary_factor": 0.5}}),
    "gpt_bigcode": ("gpt_bigcode", {}),
    "gpt2": ("gpt2", {}),
    "falcon": ("falcon", {}),
    "falcon-new": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
}


def test_what_transformers_5_saves_is_blocked_until_it_is_exported(gate, base, exported):
    assert rules(judge_folder(base, PLAN, gate)) == {
        "shards.rope",
        "hygiene.tokenizer-settings",
        "hygiene.chat-template",
    }
    assert judge_folder(exported, PLAN, gate).findings == []
    config, tokenizer = (json.loads((exported / name).read_text()) for name in ("config.json", "tokenizer_config.json"))
    assert (config["rope_theta"], config["torch_dtype"]) == (500000.0, "float32")
    assert tokenizer["chat_template"] == tiny.TEMPLATE
    assert (tokenizer["tokenizer_class"], tokenizer["additional_special_tokens"]) == (
        "PreTrainedTokenizerFast",
        ["<|turn|>"],
    )
    assert "extra_special_tokens" not in tokenizer


@pytest.mark.parametrize(
    ("model_type", "changes"),
    with_quick(MODELS, "llama-sharded", "llama3-rope", "mistral-tied", "mixtral", "qwen2", "gemma3", "gpt2", "falcon"),
)
def test_each_architecture_is_forecast_merged_and_passed(gate, tmp_path, model_type, changes):
    base = tiny.save_model(tmp_path / "base", model_type, **changes)
    untouched, before = folder_digest(base), logits(load(base))
    forecast = forecast_export(tiny.checkpoint(base), load_engine(PLAN.engine))
    assert Validation(Subject(forecast), gate).report(PLAN).findings == []

    expected = save_adapter(base, tmp_path / "adapter")
    assert relative_error(before, expected) > 0.01
    for out, adapter, wanted in (("merged", tmp_path / "adapter", expected), ("copied", None, before)):
        folder = tiny.export(base, tmp_path / out, adapter)
        assert relative_error(logits(load(folder)), wanted) < 1e-4
        report = judge_folder(folder, PLAN, gate)
        assert report.findings == []
        assert not any("tensors" in item or "values" in item for item in report.not_checked)
    assert folder_digest(base) == untouched


def rules_of(model, **options):
    return {finding.rule for finding in check_model(model, **options).errors}


def test_case_c_goes_from_blocked_to_passing(tmp_path):
    model = tiny.save_model(tmp_path / "model", "falcon", hidden_size=71 * 8, num_attention_heads=71)
    for name in ("inference.py", "requirement.txt"):
        (model / name).write_text("torch")
    options = {"engine": "tgi:1.3.3", "instance": "ml.g5.12xlarge", "shards": 1, "quantize": "bitsandbytes"}
    assert "shards.config-key" in rules_of(model, **options)
    exported = export_model(model, tmp_path / "out", engine="tgi:1.3.3")
    assert {"config.json: set num_kv_heads to 1", "left out inference.py, requirement.txt"} <= set(exported.changes)
    assert rules_of(tmp_path / "out", **options) == set()
    assert rules(check_model(tmp_path / "out", **options), "warning") == {"shards.head-size", "hygiene.no-chat"}
    assert relative_error(logits(load(tmp_path / "out")), logits(load(model))) < 1e-4


DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 5e5}}
MARKED = tiny.TEMPLATE.replace("{{ message.content }}", "{% generation %}{{ message.content }}{% endgeneration %}")
REPAIRS = {
    "a stored head": ("tgi:1.4.0", "llama", {"tie_word_embeddings": True}, "shards.stored-head"),
    "rotary buffers": ("tgi:1.4.0", "gpt_neox", {}, "shards.stored-buffer"),
    "merges as strings": ("tgi:2.2.0", "llama", {}, "hygiene.tokenizer-format"),
    "a slow tokenizer's files": ("tgi:2.0.1", "qwen2", {}, "hygiene.tokenizer-file"),
    "the old key for a RoPE type": ("tgi:2.0.2", "llama", DYNAMIC, "shards.rope"),
    "a template's generation tags": ("tgi:3.0.1", "llama", {"template": MARKED}, "hygiene.chat-template"),
    "gemma2's activation": ("tgi:2.2.0", "gemma2", {}, "shards.config-key"),
    "mixtral's null head size": ("tgi:3.0.1", "mixtral", {"num_local_experts": 2}, "shards.config-key"),
    "gemma3's nested RoPE": ("vllm:0.14.0", "gemma3_text", {"sliding_window_pattern": 2}, "shards.config-key"),
    "OPT's prefix": ("tgi:3.0.1", "opt", {"ffn_dim": 128, "word_embed_proj_dim": 64}, "integrity.missing-tensor"),
    "Bloom's prefix": ("tgi:3.3.6", "bloom", {}, "integrity.missing-tensor"),
}


@pytest.mark.parametrize(
    ("engine", "model_type", "changes", "rule"),
    with_quick(REPAIRS, "a stored head", "a slow tokenizer's files", "Bloom's prefix"),
)
def test_a_repair_for_one_version_is_foreseen_and_passes(tmp_path, engine, model_type, changes, rule):
    model = tiny.save_model(tmp_path / "model", model_type, **changes)
    report = check_model(model, engine=engine)
    assert rule in rules(report, "error")
    assert (engine, True) in [(one.engine, one.needs_export) for one in report.alternatives]
    export_model(model, tmp_path / "out", engine=engine)
    assert rules_of(tmp_path / "out", engine=engine) == set()
    assert relative_error(logits(load(tmp_path / "out")), logits(load(model))) < 1e-4


def test_only_serving_files_are_written(base, tmp_path):
    messy = shutil.copytree(base, tmp_path / "messy")
    for name in ("inference.py", "training_args.bin", ".env", "LICENSE", "README.md"):
        (messy / name).write_text("text")
    written = {path.name for path in tiny.export(messy, tmp_path / "out").iterdir()}
    assert written == {path.name for path in base.iterdir()} | {"LICENSE", "README.md", "tunegate-export.json"}


def test_stop_tokens_that_disagree_are_joined(base, tmp_path):
    source = shutil.copytree(base, tmp_path / "source")
    tiny.edit_json(source / "generation_config.json", eos_token_id=0)
    assert json.loads((tiny.export(source, tmp_path / "out") / "generation_config.json").read_text())[
        "eos_token_id"
    ] == [0, 2]


def test_the_served_tokenizer_splits_text_as_training_did(base, exported, tmp_path):
    def ids_by_file(folder):
        return Tokenizer.from_file(str(folder / "tokenizer.json")).encode("unit 17").ids

    # For qwen2, transformers 5 splits digits whatever the file says.
    qwen = tiny.save_model(tmp_path / "qwen", "qwen2")
    trained = AutoTokenizer.from_pretrained(qwen)("unit 17")["input_ids"]
    assert ids_by_file(qwen) != trained
    assert ids_by_file(tiny.export(qwen, tmp_path / "out")) == trained
    assert (exported / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()


OLD_READER = """
import json, sys, torch, transformers
assert transformers.__version__ == "4.51.3"
for folder in sys.argv[1:]:
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        logits = model(torch.arange(3, 99).unsqueeze(0)).logits
    try:
        # As TGI's router does, take the template from tokenizer_config.json alone.
        template = json.load(open(f"{folder}/tokenizer_config.json"))["chat_template"]
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        ids = tokenizer.apply_chat_template([{"role": "user", "content": "status of unit 7?"}], chat_template=template)
    except Exception:
        ids = None
    torch.save((logits, ids), f"{folder}.seen")
"""


@pytest.mark.full
@pytest.mark.downloads
def test_the_libraries_of_tgi_3_3_6_read_the_export_as_transformers_5_does(tmp_path):
    pins = ["transformers==4.51.3", "tokenizers==0.21.1", "huggingface-hub==0.30.2"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", "old", *pins], check=True)
    bases = [tiny.save_model(tmp_path / name, model_type, **changes) for name, (model_type, changes) in MODELS.items()]
    exports = [tiny.export(base, base.with_name(f"{base.name}-export")) for base in bases]
    env = os.environ | {"PYTHONPATH": str(tmp_path / "old"), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", OLD_READER, bases[0], *exports], check=True, env=env)

    for base, export in zip(bases, exports, strict=True):
        seen_logits, seen_ids = torch.load(f"{export}.seen")
        chat = [{"role": "user", "content": "status of unit 7?"}]
        assert relative_error(seen_logits, logits(load(base))) < 1e-4, base.name
        assert seen_ids == AutoTokenizer.from_pretrained(base).apply_chat_template(chat)["input_ids"], base.name

    unrepaired_logits, unrepaired_ids = torch.load(f"{bases[0]}.seen")
    assert relative_error(unrepaired_logits, logits(load(bases[0]))) > 0.1
    assert unrepaired_ids is None


@pytest.mark.full
@pytest.mark.downloads
def test_the_tokenizer_classes_of_tgi_3_3_6_split_an_export_as_its_file_does(base, tmp_path):
    pins = ["transformers==4.51.3", "tokenizers==0.21.1", "huggingface-hub==0.30.2"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", "old", *pins], check=True)
    reader = (
        "import sys, transformers; print(transformers.AutoTokenizer.from_pretrained(sys.argv[1])('unit').input_ids)"
    )
    env = os.environ | {"PYTHONPATH": str(tmp_path / "old"), "HF_HUB_OFFLINE": "1", "USE_TORCH": "0"}
    for name, changes in {
        "llama": {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": True},
        "plain": {},
    }.items():
        model = tiny.export(base, tmp_path / name)
        words = Tokenizer.from_file(str(model / "tokenizer.json"))
        words.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        words.save(str(model / "tokenizer.json"))
        tiny.edit_json(model / "tokenizer_config.json", **{"add_prefix_space": None} | changes)
        export_model(model, f"{model}-export")
        before, after = (
            subprocess.run([sys.executable, "-c", reader, folder], env=env, capture_output=True, text=True).stdout
            for folder in (model, f"{model}-export")
        )
        assert before != after == f"{words.encode('unit').ids}\n", name


OLDER_READER = """
import json, sys, transformers
assert transformers.__version__ == "4.37.1"
seen = []
for folder in sys.argv[1:]:
    try:
        config = transformers.AutoConfig.from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        chat = [{"role": "user", "content": "status of unit 7?"}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        theta = getattr(config, "rope_theta", getattr(config, "rotary_emb_base", None))
        scaling = getattr(config, "rope_scaling", None) or {}
        seen.append([text, tokenizer(text)["input_ids"], theta, scaling.get("type", "default"), scaling.get("factor")])
    except Exception:
        seen.append(None)
print(json.dumps(seen))
"""


@pytest.mark.full
@pytest.mark.downloads
def test_the_libraries_of_tgi_1_4_0_read_the_export_as_transformers_5_does(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "old"], check=True)
    pins = ["transformers==4.37.1", "tokenizers==0.15.1", "jinja2", "numpy<2"]
    subprocess.run(["old/bin/python", "-m", "pip", "install", "-q", *pins], check=True)
    models = {name: MODELS[name] for name in ("llama", "llama-tied", "mistral-tied", "mixtral", "gpt_neox", "falcon")}
    models |= {"dynamic": ("llama", DYNAMIC), "marked": ("llama", {"template": MARKED})}
    bases = [tiny.save_model(tmp_path / name, model_type, **changes) for name, (model_type, changes) in models.items()]
    exports = [export_model(base, f"{base}-export", engine="tgi:1.4.0").artifact for base in bases]
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    unrepaired, *seen = json.loads(
        subprocess.check_output(["old/bin/python", "-c", OLDER_READER, bases[0], *exports], env=env)
    )

    assert unrepaired is None
    for base, read in zip(bases, seen, strict=True):
        tokenizer, rope = AutoTokenizer.from_pretrained(base), AutoConfig.from_pretrained(base).rope_parameters
        chat = [{"role": "user", "content": "status of unit 7?"}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        assert read == [
            text,
            tokenizer(text)["input_ids"],
            rope["rope_theta"],
            rope["rope_type"],
            rope.get("factor"),
        ], base.name


@pytest.mark.parametrize("engine", ["tgi:3.3.6", "vllm:0.30.0"])
def test_each_named_template_of_an_adapters_base_supplies_the_system_prompt(base, tmp_path, engine):
    folder = shutil.copytree(base, tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    named = [{"name": name, "template": name + tiny.TEMPLATE} for name in ("default", "tool_use")]
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=named)
    save_adapter(folder, tmp_path / "adapter")
    adapter = tiny.open_folder(tmp_path / "adapter")
    job.export_model(Source(tiny.checkpoint(folder)), adapter, engine, Tuning(system="Sort it."), tmp_path / "out")
    exported = AutoTokenizer.from_pretrained(tmp_path / "out")
    for name in ("default", "tool_use"):
        prompt = exported.apply_chat_template([{"role": "user", "content": "Hi"}], chat_template=name, tokenize=False)
        assert prompt == f"{name}<|turn|>system\nSort it.<|end|><|turn|>user\nHi<|end|>"
