"""What users reported of today's models, each as a kind: checked, and exported to what transformers computes."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.engines import cpu_vllm
from support.matrix import with_quick
from support.models import current_models, other_trainers, published, sparse, tiny
from support.models.current_models import MODELS, TOKENS, load, logits, rewrite, save
from support.models.other_trainers import copy_of
from support.models.tiny import rules
from tunegate import TunegateError, check_model, export_model
from tunegate.engines.plan import Hardware
from tunegate.engines.prediction import ask_real_engine, resolve_plan
from tunegate.model.architecture.layout import read_geometry
from tunegate.stages.check.alternatives import Candidate
from tunegate.stages.check.subject import Subject
from tunegate.stages.check.validation import Validation
from tunegate.stages.export.quantization.dequantize import as_floats
from tunegate.stages.export.repair import config_files
from tunegate.stages.export.weights.floats import FP8_VALUES

NEWEST, OLDER, TGI = "vllm:0.30.0", "vllm:0.29.0", "tgi:3.3.6"


def blocked(model, engine=NEWEST, **options):
    """Return the rules that block the model, each with what it says."""
    return {finding.rule: str(finding) for finding in check_model(model, engine=engine, **options).errors}


def exported(model, engine=NEWEST, **options):
    out = model.with_name(f"{model.name}-for-{engine.replace(':', '')}")
    export_model(model, out, engine=engine, **options)
    assert blocked(out, engine) == {}
    return out


def assert_same_answers(folder, expected, within=1e-4):
    torch.testing.assert_close(logits(load(folder)), expected, atol=within, rtol=within)


# The cache


def cache_gib(model, tokens, **options):
    env = {"SM_VLLM_MAX_MODEL_LEN": tokens, "SM_VLLM_MAX_NUM_BATCHED_TOKENS": 2048} | options.pop("env", {})
    report = check_model(model, engine=NEWEST, quick=True, gpu_memory="80GiB", env=env, **options)
    return report.to_dict()["memory"]["cache_gib"]


def test_layers_with_linear_attention_keep_no_keys(tmp_path):
    """One layer in four keeps 1,024 bytes for each of 262,144 tokens on each GPU, which makes 4 GiB."""
    model = published.build(tmp_path / "model", "Qwen/Qwen3.5-27B")
    assert 4 < cache_gib(model, 1 << 18, gpus=2, env={"SM_VLLM_KV_CACHE_DTYPE": "fp8"}) < 4.1


def test_latent_attention_keeps_one_vector_on_every_shard(tmp_path):
    """A reporter's server kept 807,792 tokens of 14 such layers in 12.13 GiB."""
    config = {"model_type": "deepseek_v2", "architectures": ["DeepseekV2ForCausalLM"], "num_hidden_layers": 14}
    model = sparse.build(tmp_path / "model", config, n_routed_experts=2, max_position_embeddings=1 << 20)
    assert cache_gib(model, 807_792, gpus=1) == cache_gib(model, 807_792, gpus=2) == pytest.approx(12.13, abs=0.02)


@pytest.mark.parametrize("name", with_quick({name: name for name in MODELS}, "Gemma 4", "LFM2", "Qwen3-Next"))
@torch.no_grad()
def test_the_layers_that_keep_keys_are_those_that_do_in_transformers(tmp_path, name):
    model = current_models.build(name)
    sizes = read_geometry(json.loads(model.config.to_json_string()))
    cache = model(input_ids=torch.tensor([TOKENS]), use_cache=True).past_key_values
    kept = [layer.keys.shape for layer in cache.layers if getattr(layer, "keys", None) is not None]
    assert sum(layers for _, layers in sizes.caches) == len(kept)
    if not sizes.latent_size:
        ours = sorted((own.kv_heads, own.head_dim) for own, layers in sizes.caches for _ in range(layers))
        assert ours == sorted((shape[1], shape[3]) for shape in kept)


# Names and spare tensors


def test_layers_that_share_a_cache_pass_with_and_without_their_unused_tensors(tmp_path):
    saved = save(tmp_path / "saved", "Gemma 4 MoE")
    assert (blocked(saved), list(blocked(saved, OLDER))) == ({}, ["shards.shared-layer-norm"])
    as_published = exported(saved, OLDER)
    assert "model.layers.3.self_attn.k_proj.weight" in load_file(as_published / "model.safetensors")
    assert blocked(as_published, NEWEST) == {}
    assert_same_answers(as_published, logits(load(saved)))


RENAMED = {
    "repeated": ("Qwen3.5", "language_model.", "language_model." * 3),
    "repeated, with the tower inside": ("Qwen3.5 MoE", "model.", "model.language_model.", 1),
    "compiled": ("Gemma 4", "model.", "_orig_mod.model.", 1),
    "in a wrapper's attribute": ("Qwen3 MoE", "model.", "model.model.", 1),
    "the older form, repeated": ("Mistral 3", "language_model.", "language_model.language_model."),
}


@pytest.mark.parametrize("renaming", with_quick({key: list(value) for key, value in RENAMED.items()}, "repeated"))
def test_names_that_a_wrapper_nested_are_blocked_and_restored(tmp_path, renaming):
    name, *replacement = renaming
    sound = save(tmp_path / "sound", name)
    nested = rewrite(
        copy_of(sound, tmp_path / "nested"), lambda old: {n.replace(*replacement): t for n, t in old.items()}
    )
    assert "tunegate export" in blocked(nested)["integrity.missing-tensor"]
    mended = exported(nested)
    assert load_file(mended / "model.safetensors").keys() == load_file(sound / "model.safetensors").keys()
    assert_same_answers(mended, logits(load(sound)))


def test_the_names_in_memory_pass_for_vllm_once_the_tower_has_its_old_ones(tmp_path):
    model = save(tmp_path / "model", "Gemma 3")
    expected = logits(load(model))
    current_models.build("Gemma 3").save_pretrained(model, save_original_format=False)
    assert "vision_model." in blocked(model)["integrity.missing-tensor"]
    assert blocked(model, env={"SM_VLLM_LANGUAGE_MODEL_ONLY": "true"}) == {}
    mended = exported(model)
    assert "vision_tower.vision_model.post_layernorm.weight" in load_file(mended / "model.safetensors")
    assert_same_answers(mended, expected)
    assert list(blocked(copy_of(mended, tmp_path / "bare", "*processor_config.json"))) == ["hygiene.processor"]


@pytest.mark.parametrize(
    ("name", "spare"), [("Qwen3.5", "mtp.fc.weight"), ("GLM-4 MoE", "model.layers.2.eh_proj.weight")]
)
def test_a_prediction_head_passes_and_is_exported(tmp_path, name, spare):
    model = rewrite(save(tmp_path / "model", name), lambda tensors: tensors | {spare: torch.ones(4, 4)})
    assert spare in load_file(exported(model) / "model.safetensors")


@pytest.mark.parametrize("name", with_quick({name: name for name in ("Qwen3.5", "Gemma 3", "Llama 4")}, "Qwen3.5"))
def test_an_adapter_of_the_language_model_alone_is_merged_into_the_whole(tmp_path, name):
    base = save(tmp_path / "base", name)
    whole = load(base)
    text = AutoModelForCausalLM.from_config(whole.config.text_config)
    text.model, text.lm_head = whole.get_decoder(), whole.get_output_embeddings()
    text.model = getattr(text.model, "model", text.model)
    tuned = get_peft_model(text, LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False)).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    assert_same_answers(exported(tmp_path / "adapter", base=base), logits(tuned))


def test_experts_pass_fused_or_one_by_one_and_none_may_be_missing(tmp_path):
    fused = save(tmp_path / "fused", "Qwen3.5 MoE")
    current_models.build("Qwen3.5 MoE").save_pretrained(fused, save_original_format=False)
    shutil.copy(exported(fused) / "config.json", fused)
    split = current_models.with_split_experts(save(tmp_path / "split", "Gemma 4 MoE"))
    assert blocked(fused, "vllm:0.21.0") == blocked(split) == {}
    rewrite(split, lambda tensors: {name: t for name, t in tensors.items() if "1.experts.3.up_proj" not in name})
    assert "experts.3.up_proj" in blocked(split)["integrity.missing-tensor"]


# Quantized weights


@pytest.mark.parametrize(("code", "dtype"), [("F8_E4M3", torch.float8_e4m3fn), ("F8_E5M2", torch.float8_e5m2)])
def test_each_byte_of_fp8_has_the_value_that_torch_gives_it(code, dtype):
    expected = torch.arange(256, dtype=torch.uint8).view(dtype).float().nan_to_num(*[float("nan")] * 3)
    np.testing.assert_array_equal(FP8_VALUES[code], expected.numpy())


def float_recipe(folder, tensors, name, **settings):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return as_floats(tiny.checkpoint(folder)).recipes[name]


def rows_of(recipe, start, count):
    out = np.empty((min(count, recipe.rows - start), recipe.columns), np.float32)
    recipe.prepare()(start, out)
    return out


@given(
    experts=st.sampled_from([(), (2,)]),
    sizes=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    block=st.tuples(st.integers(1, 24), st.integers(1, 24)),
    rows=st.tuples(st.integers(0, 99), st.integers(1, 30)),
)
def test_any_rows_of_fp8_in_blocks(tmp_path_factory, experts, sizes, block, rows):
    torch.manual_seed(0)
    weight = torch.randn(*experts, *sizes).to(torch.float8_e4m3fn)
    scale = torch.rand(*experts, -(-sizes[0] // block[0]), -(-sizes[1] // block[1]))
    spread = scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : sizes[0], : sizes[1]]
    tensors = {"a.weight": weight, "a.weight_scale_inv": scale}
    folder = tmp_path_factory.getbasetemp() / "fp8"
    recipe = float_recipe(folder, tensors, "a.weight", quant_method="fp8", weight_block_size=block)
    start = rows[0] % recipe.rows
    expected = (weight.float() * spread).flatten(0, -2)[start : start + rows[1]]
    np.testing.assert_array_equal(rows_of(recipe, start, rows[1]), expected.numpy())


@given(sizes=st.tuples(*[st.integers(1, 3)] * 3), rows=st.tuples(st.integers(0, 999), st.integers(1, 200)))
def test_any_rows_of_mxfp4_are_those_of_transformers(tmp_path_factory, sizes, rows):
    torch.manual_seed(0)
    blocks, scales = (
        torch.randint(256, (*sizes, 16), dtype=torch.uint8),
        torch.randint(110, 140, sizes, dtype=torch.uint8),
    )
    tensors = {"experts.up_blocks": blocks, "experts.up_scales": scales}
    recipe = float_recipe(tmp_path_factory.getbasetemp() / "mxfp4", tensors, "experts.up", quant_method="mxfp4")
    start = rows[0] % recipe.rows
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).flatten(0, 1)[start : start + rows[1]]
    np.testing.assert_array_equal(rows_of(recipe, start, rows[1]), expected.numpy())


def test_dequantizing_removes_the_settings_of_the_language_model_too(tmp_path):
    model = current_models.as_fp8(save(tmp_path / "model", "Mistral 3"))
    config = json.loads((model / "config.json").read_text())
    tiny.edit_json(
        model / "config.json",
        text_config=config["text_config"] | {"quantization_config": config["quantization_config"]},
    )
    assert "quantization_config" not in (exported(model, dtype="bfloat16") / "config.json").read_text()


def test_mxfp4_experts_are_compared_with_the_config(tmp_path):
    model = current_models.as_mxfp4(save(tmp_path / "model", "gpt-oss"))
    assert check_model(model, engine=NEWEST).findings == []
    rewrite(model, lambda tensors: {name: t for name, t in tensors.items() if "1.mlp.experts.down_proj_s" not in name})
    assert "down_proj_scales" in blocked(model)["integrity.missing-tensor"]


ROUTERS = {"Gemma 4": ("Gemma 4 MoE", r"proj", True), "GLM": ("GLM-4 MoE", "_proj|gate", True)}
ROUTERS["a type that loads them"] = ("Qwen3 MoE", "_proj|gate", False)


@pytest.mark.parametrize(("name", "modules", "is_blocked"), ROUTERS.values(), ids=ROUTERS)
def test_a_quantized_router_is_blocked_and_restored(tmp_path, name, modules, is_blocked):
    floats = current_models.with_split_experts(save(tmp_path / "floats", name))
    model = current_models.as_fp8(copy_of(floats, tmp_path / "model"), modules)
    assert list(blocked(model)) == ["integrity.packed-router"] * is_blocked
    before, after = (load_file(folder / "model.safetensors") for folder in (floats, exported(model)))
    router = next(key for key in before if key.endswith(("mlp.gate.weight", "router.proj.weight")))
    assert after["model.layers.0.self_attn.q_proj.weight"].dtype == torch.float8_e4m3fn
    if is_blocked:
        torch.testing.assert_close(after[router], before[router], atol=1e-3, rtol=0.07)


# Configs


@pytest.mark.parametrize("engine", [NEWEST, TGI])
@pytest.mark.parametrize("name", with_quick({name: name for name in MODELS}, "Gemma 4 MoE", "Gemma 3"))
def test_no_repair_changes_what_a_config_means(tmp_path, name, engine):
    base = save(tmp_path / "base", name)
    export_model(base, tmp_path / "out", engine=engine)
    assert_same_answers(tmp_path / "out", logits(load(base)), within=0)


def test_a_repair_that_would_change_the_meaning_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(
        config_files, "old_rope_keys", lambda _: {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    )
    with pytest.raises(TunegateError, match="change the meaning of rope_parameters"):
        export_model(save(tmp_path / "base", "Qwen3 MoE"), tmp_path / "out", engine=TGI)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("engine", [NEWEST, "vllm:0.25.0"])
@pytest.mark.parametrize("name", ["Mistral 3", "Gemma 4"])
def test_a_towers_axial_rope_is_blocked_and_renamed(tmp_path, name, engine):
    model = save(tmp_path / "model", name)
    assert "axial" in str(blocked(model, engine))
    assert "axial" not in (exported(model, engine) / "config.json").read_text()


def test_an_older_transformers_gets_the_rope_of_a_model_that_sees(tmp_path):
    rope = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}}
    rope["sliding_attention"] = {"rope_type": "default", "rope_theta": 1e4}
    model = save(
        tmp_path / "model", "Gemma 3", text_config=MODELS["Gemma 3"][1]["text_config"] | {"rope_parameters": rope}
    )
    assert "text_config.rope_scaling" in str(blocked(model, TGI))
    export_model(model, tmp_path / "out", engine=TGI)
    assert "text_config" not in str(blocked(tmp_path / "out", TGI))
    assert_same_answers(tmp_path / "out", logits(load(model)))


READ_CONFIGS = """
import json, sys, transformers
folders = json.load(open(sys.argv[1]))
configs = map(transformers.AutoConfig.from_pretrained, folders)
json.dump([json.loads(config.to_json_string(False)) for config in configs], open(sys.argv[2], "w"))
"""


@pytest.mark.full
@pytest.mark.downloads
def test_the_engines_transformers_reads_each_export_as_ours_reads_its_source(tmp_path, real_vllm):
    bases = [save(tmp_path / str(number), name) for number, name in enumerate(MODELS)]
    (tmp_path / "read.py").write_text(READ_CONFIGS)
    readings = cpu_vllm.run(real_vllm, tmp_path / "read.py", [str(exported(base)) for base in bases])
    for name, base, theirs in zip(MODELS, bases, readings, strict=True):
        differing = set(config_files.differences(json.loads((base / "config.json").read_text()), theirs))
        # The older release calls the towers' usual RoPE `default`.
        assert differing <= {"transformers_version", "vision_config.rope_parameters.rope_type"}, name


@pytest.mark.full
@pytest.mark.downloads
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("engine", [OLDER, NEWEST])
def test_the_engines_own_loader_takes_each_export(tmp_path, gate, mistral, engines, engine):
    folders = [exported(save(tmp_path / str(number), name), engine) for number, name in enumerate(MODELS)]
    checkpoints = list(map(tiny.checkpoint, [*folders, mistral]))
    starts = [(each, resolve_plan(each, engine, Hardware())) for each in checkpoints]
    blocking = {}
    for name, (model, plan), answer in zip([*MODELS, "Mistral's format"], starts, ask_real_engine(starts), strict=True):
        measured = Validation(Subject(model, "check"), gate).measure(Candidate(plan), answer)
        if errors := gate.judge(*measured).errors or not answer.covers("weights"):
            blocking[name] = (errors, answer.not_checked)
    assert blocking == {}


# Other trainers' files


@pytest.fixture
def mistral(tmp_path):
    return other_trainers.add_mistral_format(tiny.save_model(tmp_path / "both", "mistral", sliding_window=None))


def test_mistrals_own_format_is_judged_as_vllm_reads_it(tmp_path, mistral):
    native = copy_of(mistral, tmp_path / "native", "model*", "*config.json", "tokenizer*", "*.jinja")
    assert blocked(mistral) == blocked(native) == {}
    assert "consolidated.safetensors" not in [
        finding.subject for finding in check_model(mistral, engine=NEWEST).findings
    ]
    assert "Mistral's own format" in blocked(native, TGI)["hygiene.weights"]
    assert list(blocked(copy_of(native, tmp_path / "mute", "tekken.json"))) == ["hygiene.tokenizer"]
    tensors = load_file(mistral / "consolidated.safetensors")
    del tensors["layers.1.attention.wk.weight"]
    save_file(tensors, mistral / "consolidated.safetensors")
    assert "layers.1.self_attn.k_proj" in blocked(mistral)["integrity.missing-tensor"]


def test_mistrals_own_format_is_converted(tmp_path, mistral):
    native = copy_of(mistral, tmp_path / "native", "model*", "*config.json", "tokenizer*", "*.jinja")
    with pytest.raises(TunegateError, match=r"no tokenizer\.json"):
        export_model(native, tmp_path / "out")
    tokenizer = copy_of(mistral, tmp_path / "tokenizer", "config.json", "params.json")
    assert_same_answers(exported(native, TGI, base=tokenizer), logits(load(mistral)))


RANKED = {
    "verl": (other_trainers.as_verl, {}, "verl"),
    "verl, hybrid": (other_trainers.as_verl, {"shards": 2, "replicas": 2}, "verl"),
    "ZeRO 3": (other_trainers.as_zero, {}, "DeepSpeed"),
    "ZeRO 2": (other_trainers.as_zero, {"stage": 2}, "DeepSpeed"),
}


@pytest.mark.parametrize(("write", "options", "trainer"), RANKED.values(), ids=RANKED)
def test_the_files_of_several_ranks_are_named_and_joined(tmp_path, base, write, options, trainer):
    folder = write(base, tmp_path / "ranks", **options)
    assert trainer in blocked(folder)["hygiene.weights"]
    assert rules(check_model(folder, engine=NEWEST), "error") == {"hygiene.weights"}
    joined = load_file(exported(folder) / "model.safetensors")
    torch.testing.assert_close(joined, load_file(base / "model.safetensors"), atol=0, rtol=0)


def test_ranks_that_cannot_be_joined_get_the_trainers_own_tool_or_the_missing_rank(tmp_path, base):
    with pytest.raises(TunegateError, match=r"not split by rows.*model_merger"):
        export_model(other_trainers.as_verl(base, tmp_path / "columns", shards=2, axis=1), tmp_path / "out")
    zero = other_trainers.as_zero(base, tmp_path / "zero")
    shutil.move(zero / "global_step7" / "bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt", tmp_path)
    with pytest.raises(TunegateError, match="lacks the optim_states file of rank 2"):
        export_model(zero, tmp_path / "out")
