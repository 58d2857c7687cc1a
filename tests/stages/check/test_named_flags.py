"""Flags that name a file or change the model, the state of hybrid models, and versions without a record."""

import json

import pytest
from transformers import AutoConfig

from support.gates.faults import SMALL, typed
from support.models import sparse
from support.models.current_models import save
from support.models.tiny import edit_json, rules
from tunegate import check_model

VLLM = "vllm:0.30.0"
UNRECORDED = "vllm:0.99.0"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
LINEAR = {"rope_type": "linear", "factor": 4.0}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return sparse.build(tmp_path_factory.mktemp("small"), SMALL, rope_theta=500000.0)


def checked(model, engine=VLLM, gpu_memory=None, **flags):
    env = {
        f"SM_VLLM_{name.upper()}": each if isinstance(each, str) else json.dumps(each) for name, each in flags.items()
    }
    return check_model(model, engine=engine, quick=True, env=env, gpu_memory=gpu_memory)


@pytest.mark.parametrize("head", ["mtp.fc.weight", "model.layers.2.eh_proj.weight"])
def test_speculating_with_the_models_own_head_needs_that_head(small, tmp_path, head):
    config = SMALL | typed("glm4", "Glm4ForCausalLM", pad_token_id=0, num_nextn_predict_layers=1)
    whole = sparse.write_model(tmp_path, config, sparse.float_tensors(config) | {head: ("BF16", (8, 8))})
    for flags in (
        {"speculative_config": {"method": "deepseek_mtp", "num_speculative_tokens": 1}},
        {"spec_method": "mtp"},
    ):
        assert "draft head" in str(*checked(small, **flags).errors)
        assert checked(whole, **flags).errors == []


def test_a_draft_model_must_be_named_and_share_the_vocabulary(small, tmp_path):
    def drafted(**settings):
        return checked(small, speculative_config={"num_speculative_tokens": 3, **settings})

    assert drafted(model=str(small)).errors == drafted(method="ngram").errors == []
    assert "needs a model" in str(*drafted().errors)
    assert "999 tokens" in str(*drafted(model=str(sparse.build(tmp_path, SMALL, vocab_size=999))).errors)
    assert any("/elsewhere/draft" in line for line in drafted(model="/elsewhere/draft").not_checked)


@pytest.mark.parametrize(
    ("overrides", "found"),
    [
        ({"max_position_embeddings": 4096}, set()),
        ({"num_hidden_layers": 3}, {"integrity.missing-tensor", "shards.flag-effect"}),
        ({"num_key_value_heads": "four"}, {"integrity.readable", "shards.flag-effect"}),
        ({"rope_scaling": YARN}, {"shards.flag-fit", "shards.flag-effect"}),
        ({"rope_parameters": YARN | {"rope_theta": 500000.0}}, {"shards.flag-effect"}),
    ],
)
def test_the_overridden_config_is_what_is_judged(small, overrides, found):
    assert rules(checked(small, hf_overrides=overrides)) == found


@pytest.mark.parametrize(
    ("version", "model_type", "overrides", "is_dropped"),
    [
        ("0.33.0", "qwen2", {"rope_parameters": YARN}, False),
        ("0.36.0", "qwen2", {"rope_parameters": YARN}, True),
        ("0.36.0", "qwen3", {"rope_parameters": YARN}, False),
        ("0.36.0", "qwen3", {"rope_scaling": YARN}, True),
        ("0.36.0", "llama", {"rope_scaling": YARN, "rope_theta": 1e6}, False),
        ("0.33.0", "llama", {"rope_scaling": YARN, "rope_theta": 1e6}, True),
    ],
)
def test_whether_rope_theta_survives_depends_on_the_version(tmp_path, version, model_type, overrides, is_dropped):
    model = sparse.build(tmp_path, SMALL, **typed(model_type, f"{model_type.title()}ForCausalLM", rope_theta=1e6))
    assert (
        "drops the model's rope_theta" in str(checked(model, f"vllm:{version}", hf_overrides=overrides).errors)
    ) == is_dropped


@pytest.mark.parametrize("named", [{"subfolder": "eagle3"}, {}])
def test_a_draft_may_lie_in_a_folder_of_the_model_from_0_35(tmp_path, named):
    model = sparse.build(tmp_path, SMALL)
    (model / "eagle3").mkdir()
    (model / "eagle3" / "config.json").write_bytes((model / "config.json").read_bytes())
    settings = {"method": "eagle3", "num_speculative_tokens": 3, **named}
    assert checked(model, "vllm:0.36.0", speculative_config=settings).errors == []
    assert "needs a model" in str(checked(model, speculative_config=settings).errors)


def test_qwens_own_recipe_for_a_long_context_passes(tmp_path):
    model = sparse.build(tmp_path, SMALL, **typed("qwen3", "Qwen3ForCausalLM", rope_theta=1e6))
    overrides = {"rope_scaling": YARN, "max_position_embeddings": 32768}
    assert checked(model, hf_overrides=overrides, max_model_len=32768).errors == []


def test_other_flags_that_name_a_file_or_change_the_model_are_listed(small):
    flags = {
        "tokenizer": "/a",
        "hf_config_path": "/b",
        "override_generation_config": {"top_k": 1},
        "model_impl": "auto",
    }
    listed = " ".join(checked(small, **flags, seed=1).not_checked)
    assert [name for name in (*flags, "seed") if name.upper() in listed] == list(flags)[:3]


def test_each_sequence_of_a_hybrid_model_needs_a_block(tmp_path):
    linear = {"linear_num_value_heads": 64, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    layers = {"num_hidden_layers": 16, "layer_types": ["linear_attention", "full_attention"] * 8}
    config = SMALL | typed("qwen3_5_text", "Qwen3_5ForCausalLM", mamba_ssm_dtype="float32", **linear, **layers)
    model = sparse.build(tmp_path, config)
    # A block is 8 layers of 4 MiB, and about 6.5 GiB are left for blocks.
    report = checked(model, gpu_memory="8GiB")
    assert [(each.rule, each.remedy) for each in report.errors] == [("memory.sequences", "Set --max-num-seqs to 128.")]
    assert report.alternatives[0].env["SM_VLLM_MAX_NUM_SEQS"] == "128"
    assert rules(checked(model, gpu_memory="8GiB", max_num_seqs=200)) == {"memory.tight-sequences"}
    for flags in ({"max_num_seqs": 128}, {"enforce_eager": "true"}, {"mamba_ssm_cache_dtype": "float16"}):
        assert checked(model, gpu_memory="8GiB", **flags).findings == []


@pytest.mark.parametrize(
    "flags", [{"new_flag": "1"}, {"dtype": "float8"}, {"reasoning_parser": "new"}, {"quantization": "new"}]
)
def test_what_only_the_nearest_record_lacks_is_not_checked(small, flags):
    assert checked(small, **flags).errors
    report = checked(small, UNRECORDED, **flags)
    assert report.errors == []
    assert any("was judged by the record of" in line for line in report.not_checked)
    assert any(f"whether {UNRECORDED} takes" in line for line in report.not_checked)


def test_an_unknown_architecture_is_not_checked_and_a_wrong_value_still_blocks(small, tmp_path):
    model = sparse.write_model(tmp_path, SMALL | typed("novel", "NovelForCausalLM"), sparse.float_tensors(SMALL))
    assert rules(checked(model), "error") == {"shards.model-type"}
    report = checked(model, UNRECORDED)
    assert (report.errors, any("NovelForCausalLM" in line for line in report.not_checked)) == ([], True)
    assert rules(checked(small, UNRECORDED, max_num_seqs="many"), "error") == {"shards.variable"}


@pytest.mark.parametrize("key", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize(
    "stored",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e9}},
        {"rope_theta": 1e9},
        {"rope_theta": 1e9, "rope_scaling": LINEAR | {"factor": 2.0}},
    ],
)
def test_a_nested_override_of_either_rope_key_is_merged_into_the_stored_settings(tmp_path, stored, key):
    def judged(name, rope, **flags):
        model = save(tmp_path / name, "Mistral 3")
        text = json.loads((model / "config.json").read_text())["text_config"]
        del text["rope_parameters"]
        edit_json(model / "config.json", text_config=text | rope | {"max_position_embeddings": 8192})
        reports = [checked(model, "vllm:0.36.0", max_model_len=length, **flags) for length in (32768, 32769)]
        return model, [[finding.rule for finding in report.errors] for report in reports]

    model, overridden = judged("stored", stored, hf_overrides={"text_config": {key: LINEAR}})
    # vLLM updates the dict that transformers gives for the key.
    loaded = AutoConfig.from_pretrained(model).text_config
    getattr(loaded, key).update(LINEAR)
    assert overridden == judged("edited", {"rope_parameters": loaded.rope_parameters})[1]
    assert overridden == [[], ["shards.token-limits"]]
