"""Wherever a finding says to run `tunegate export`, the export clears that finding."""

import json

import pytest
import torch
import yaml
from safetensors.torch import load_file
from tokenizers import Tokenizer, pre_tokenizers, processors
from transformers import AutoTokenizer

from support.gates import faults
from support.gates.faults import NEOX, QWEN2, SMALL, edit, real, small, template
from support.models import current_models, reference, sparse, tiny
from support.models.tiny import PLAN, judge_folder, rules
from tunegate import check_model, export_model
from tunegate.core.shipped import CONFIGS
from tunegate.stages.check.tables import SERVING_SCHEMAS

TGI = "tgi:3.3.6"
VLLM = "vllm:0.30.0"
SETTINGS = "tokenizer_config.json"


def rules_that_say_to_export():
    suites = (yaml.safe_load((CONFIGS / "suites" / f"{name}.yaml").read_text()) for name in SERVING_SCHEMAS)
    rules = [expectation["meta"] for suite in suites for expectation in suite["expectations"]]
    wordings = [(rule["rule"], wording) for rule in rules for wording in (rule, *rule.get("wordings", ()))]
    return {name for name, wording in wordings if "tunegate export" in wording.get("remedy", "")}


def tensors(change, model=SMALL, quantizer=None):
    def make(folder, _exported):
        config, stored = (quantizer or (lambda *pair: pair))(model, sparse.float_tensors(model))
        return sparse.write_model(folder, config, change(stored))

    return make


def renamed(old, new, **options):
    return tensors(lambda stored: {name.replace(old, new, 1): each for name, each in stored.items()}, **options)


def saved(model_type, **changes):
    return lambda folder, _exported: tiny.save_model(folder, model_type, **changes)


def current(name, then=lambda folder: folder):
    return lambda folder, _exported: then(current_models.save(folder, name))


def steps(settings, text=None, **new):
    def change(folder):
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        for name, step in new.items():
            setattr(tokenizer, name, step)
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").unlink(missing_ok=True)
        tiny.edit_json(folder / SETTINGS, **{"chat_template": text or tiny.TEMPLATE} | settings)

    return real(change)


def pickled(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def as_nf4(folder, exported):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained(exported, quantization_config=settings).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def as_compressed(config, stored):
    packed = sparse.as_awq(config, stored)[1]
    packed = {name.replace("qweight", "weight_packed"): each for name, each in packed.items()}
    return config | {"quantization_config": {"quant_method": "compressed-tensors"}}, packed


def with_fp8_routers(folder):
    return current_models.as_fp8(current_models.with_split_experts(folder), "_proj|gate")


FLAT = {"model.layers.0._fsdp_wrapped_module._flat_param": ("F32", (99,))}
ADDS_BOS = processors.TemplateProcessing(single="<pad> $A", special_tokens=[("<pad>", 0)])
ASKS_FOR_BOS = {"tokenizer_class": "GPTNeoXTokenizer", "bos_token": "<pad>", "add_bos_token": True}
LOOP = "{% for m in messages %}{{ m.content }}{% endfor %}"
# rule, the model, and the engine
FAULTS = [
    ("integrity.flat-parameter", tensors(lambda stored: stored | FLAT), VLLM),
    ("integrity.unexpected-tensor", tensors(lambda stored: stored | FLAT), TGI),
    ("integrity.packed-router", current("GLM-4 MoE", with_fp8_routers), VLLM),
    ("integrity.missing-tensor", renamed("model.", "_orig_mod.model."), VLLM),
    ("integrity.missing-tensor", renamed("model.", "model.model.", quantizer=sparse.as_awq), VLLM),
    ("integrity.missing-tensor", renamed("model.", "model.model.", quantizer=as_compressed), VLLM),
    ("integrity.missing-tensor", renamed("model.", "", quantizer=as_compressed), VLLM),
    ("integrity.missing-tensor", current("Gemma 3"), VLLM),
    ("integrity.tied-head", real(edit("config.json", tie_word_embeddings=True)), TGI),
    ("integrity.declared-storage", real(edit("config.json", dtype="bfloat16", torch_dtype="bfloat16")), TGI),
    ("integrity.adapter-vocabulary", faults.adapter(rows=321, target_modules=["q_proj", "lm_head"]), TGI),
    ("shards.auto-model", saved("gpt2"), TGI),
    ("shards.shardable", saved("gpt2"), TGI),
    ("shards.packed-weights", as_nf4, TGI),
    ("shards.quantize", as_nf4, VLLM),
    ("shards.rope", saved("llama"), TGI),
    ("shards.stored-head", saved("mistral", tie_word_embeddings=True), TGI),
    ("shards.stored-buffer", small(**NEOX), "tgi:1.4.0"),
    ("shards.shared-layer-norm", current("Gemma 4 MoE"), "vllm:0.29.0"),
    ("shards.model-max-length", small(then=edit(SETTINGS, model_max_length=512)), TGI),
    ("shards.sliding-window", small(**QWEN2, use_sliding_window=False, sliding_window=1024), TGI),
    ("shards.config-field", small(then=edit("config.json", max_position_embeddings=512.0)), VLLM),
    ("hygiene.adapter", faults.adapter(), TGI),
    ("hygiene.weights", real(pickled), TGI),
    ("hygiene.pickled-weights", real(pickled), VLLM),
    ("hygiene.config", real(lambda folder: (folder / "config.json").unlink()), TGI),
    ("hygiene.tokenizer-file", saved("qwen2"), "tgi:2.0.1"),
    ("hygiene.tokenizer-settings", saved("llama"), TGI),
    ("hygiene.tokenizer-format", small(then=faults.bpe_tokenizer), "tgi:2.3.0"),
    ("hygiene.chat-template", saved("llama"), TGI),
    ("hygiene.chat-template", real(faults.add("chat_template.json", json.dumps({"chat_template": LOOP}))), TGI),
    ("hygiene.template-rendering", small(then=template("{{ messages.0.role }}" + LOOP)), TGI),
    ("hygiene.template-prompt", small(then=template(LOOP.replace("%}", "%}\n", 1))), TGI),
    ("hygiene.template-white-space", small(then=template("{% if tools %}\nTools{% endif %}" + LOOP)), TGI),
    (
        "hygiene.doubled-bos",
        steps({"bos_token": "<pad>"}, "{{ bos_token }}" + LOOP, post_processor=ADDS_BOS),
        "tgi:2.0.2",
    ),
    ("hygiene.prefix-space", steps({}, pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True)), TGI),
    ("hygiene.prefix-space", steps({"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}), TGI),
    ("hygiene.byte-level", steps({"tokenizer_class": "LlamaTokenizerFast"}), VLLM),
    ("hygiene.missing-bos", steps(ASKS_FOR_BOS | {"chat_template": None}), VLLM),
    ("hygiene.missing-text-bos", steps(ASKS_FOR_BOS), VLLM),
]


def test_every_rule_that_says_to_export_is_tried():
    found = rules_that_say_to_export()
    assert len(found) > 20
    # The last two have tests of their own here. The remedy of shards.config-field comes from its table.
    assert {rule for rule, _, _ in FAULTS} | {"integrity.float-weights", "integrity.shape"} == {
        *found,
        "shards.config-field",
    }


@pytest.mark.parametrize(("rule", "make", "engine"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_exporting_clears_the_finding(exported, tmp_path, monkeypatch, rule, make, engine):
    monkeypatch.setattr("tunegate.stages.check.validation.MAX_ALTERNATIVES", 0)
    model = make(tmp_path / "model", exported)
    options = {"engine": engine, "quick": rule != "integrity.tied-head", "shards": 1 + (rule == "shards.shardable")}
    findings = [finding for finding in check_model(model, **options).findings if finding.rule == rule]
    assert any("tunegate export" in finding.remedy for finding in findings), findings
    export_model(model, tmp_path / "out", engine=engine, base=exported if rule == "hygiene.config" else None)
    after = check_model(tmp_path / "out", **options)
    assert (rule in rules(after), after.errors) == (False, [])


def test_transformers_keeps_the_bos_that_a_merge_takes_out_for_an_old_tgi(exported, tmp_path):
    settings = {"bos_token": "<pad>", "chat_template": "{{ bos_token }}" + LOOP}
    base = steps(settings, post_processor=ADDS_BOS)(tmp_path / "base", exported)
    (base / "chat_template.jinja").unlink(missing_ok=True)
    reference.trained(reference.load(base)).save_pretrained(tmp_path / "adapter")
    export_model(tmp_path / "adapter", tmp_path / "out", engine="tgi:2.0.2")
    chat = [{"role": "user", "content": "hi"}]
    assert AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(chat, tokenize=False) == "<pad>hi"
    assert "hygiene.doubled-bos" not in rules(check_model(tmp_path / "out", engine="tgi:2.0.2", quick=True))


def test_a_pipelines_quantized_model_passes_once_it_is_exported_as_floats(tmp_path, gate):
    model = current_models.as_fp8(current_models.save(tmp_path / "model", "OLMo 2"))
    plan = PLAN.model_copy(update={"engine": VLLM})
    assert rules(judge_folder(model, plan, gate), "error") == {"integrity.float-weights"}
    export_model(model, tmp_path / "out", engine=VLLM, dtype="bfloat16")
    assert judge_folder(tmp_path / "out", plan, gate).errors == []


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_ungathered_pieces_are_replaced_by_the_sharded_checkpoint_beside_them(model, exported, tmp_path):
    from torch.distributed import checkpoint

    sharded = model / "pytorch_model_fsdp_0"
    checkpoint.save({"model": load_file(model / "model.safetensors")}, checkpoint_id=sharded, no_dist=True)
    tiny.edit_weights(
        model, lambda stored: stored.update({name: t.flatten()[:8].clone() for name, t in stored.items()})
    )
    (finding,) = [each for each in check_model(model, quick=True).errors if each.rule == "integrity.shape"]
    assert f"export on the sharded checkpoint in {sharded.name}" in finding.remedy
    export_model(sharded, tmp_path / "out", base=exported)
    assert check_model(tmp_path / "out").errors == []
