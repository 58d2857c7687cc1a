"""Adapters that vLLM serves unmerged: what it refuses, and what it loads and does not apply."""

import json

import pytest
from peft import LoraConfig, get_peft_model

from support.gates.faults import SMALL, typed
from support.models import current_models, sparse, tiny
from support.models.tiny import command, rules
from tunegate import TunegateError, check_model
from tunegate.engines.catalog import engine_names, load_engine
from tunegate.engines.plan import ServingPlan
from tunegate.engines.prediction import read_setup
from tunegate.engines.settings.classes import recorded_changes
from tunegate.engines.vllm.adapters import adapter_problems
from tunegate.engines.vllm.flags import variable_of

VLLM = "vllm:0.30.0"
NEWEST = f"vllm:{list(recorded_changes())[-1]}"
REFUSED = "shards.adapter-refused"
UNAPPLIED = "shards.adapter-unapplied"
LORA = {"peft_type": "LORA", "r": 8, "lora_alpha": 16}
SIZES = {"self_attn.q_proj": (512, 512), "mlp.down_proj": (512, 1024)}


def matrices(module, outputs, inputs, rank=8):
    name = f"base_model.model.{module}"
    return {f"{name}.lora_A.weight": ("F32", (rank, inputs)), f"{name}.lora_B.weight": ("F32", (outputs, rank))}


def write_adapter(folder, more=None, prefix="model.", **options):
    config = LORA | {"target_modules": ["q_proj", "down_proj"]} | options
    tensors = {}
    for layer in range(2):
        for module, sizes in SIZES.items():
            tensors |= matrices(f"{prefix}layers.{layer}.{module}", *sizes, config["r"] or 8)
    folder.mkdir(parents=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    sparse.write_safetensors(folder / "adapter_model.safetensors", tensors | (more or {}))
    return folder


def flags(*switches, **values):
    given = dict.fromkeys(("enable_lora", *switches), "true") | values
    return {variable_of(name): value if isinstance(value, str) else json.dumps(value) for name, value in given.items()}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return sparse.build(tmp_path_factory.mktemp("small"), SMALL)


def checked(model, *adapters, engine=VLLM, **options):
    return check_model(model, engine=engine, adapters=adapters, quick=True, **options)


HEAD = matrices("lm_head", 1000, 512)
Q_A = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
# the adapter, the engine, its flags, the rule, and words that the finding must hold
FAULTS = [
    ({"modules_to_save": ["lm_head"]}, VLLM, flags(), REFUSED, "modules_to_save"),
    ({"use_dora": True}, NEWEST, flags(), REFUSED, "DoRA"),
    ({"r": 32}, VLLM, flags(), REFUSED, "--max-lora-rank to 32"),
    ({"r": 0}, VLLM, flags(), REFUSED, "positive numbers"),
    ({"peft_type": "IA3"}, VLLM, flags(), REFUSED, "only LoRA"),
    ({"alpha_pattern": {"(": 2}}, VLLM, flags(), REFUSED, "regular expression"),
    ({"more": {"base_model.model.lm_head.weight": ("F32", (1000, 512))}}, VLLM, flags(), REFUSED, "not a LoRA matrix"),
    ({"more": matrices("model.layers.0.mlp.c_fc", 8, 8)}, VLLM, flags(), REFUSED, "no module named c_fc"),
    ({"init_lora_weights": "pissa"}, VLLM, flags(), UNAPPLIED, "changes the base's weights"),
    ({"init_lora_weights": "pissa"}, NEWEST, flags(), REFUSED, "changes the base's weights"),
    ({"alpha_pattern": {"q_proj": 32}}, VLLM, flags(), UNAPPLIED, "scale of 4, and gets 2"),
    ({"prefix": "model.language_model."}, VLLM, flags(), UNAPPLIED, "no module of this name"),
    ({}, VLLM, flags(lora_target_modules="qkv_proj"), UNAPPLIED, "leaves out down_proj"),
    ({"more": HEAD}, NEWEST, flags(), UNAPPLIED, "--enable-lora-embedding-modules"),
    ({"more": {Q_A: ("F32", (8, 256))}}, VLLM, flags(), UNAPPLIED, "shape"),
    ({"target_modules": ["q_proj", "down_proj", "o_proj"]}, VLLM, flags(), UNAPPLIED, "not stored"),
]


@pytest.mark.parametrize(("options", "engine", "env", "rule", "words"), FAULTS, ids=[row[4] for row in FAULTS])
def test_a_faulty_adapter_is_blocked(small, tmp_path, options, engine, env, rule, words):
    report = checked(small, write_adapter(tmp_path / "adapter", **options), engine=engine, env=env)
    assert rules(report, "error") == {rule}
    assert words in " ".join(map(str, report.errors))
    assert all(each.engine.startswith("vllm") and each.env["SM_VLLM_ENABLE_LORA"] for each in report.alternatives)


SOUND = [
    ({}, VLLM, flags()),
    ({"r": 32, "use_rslora": True}, VLLM, flags(max_lora_rank="32")),
    ({"alpha_pattern": {"q_proj": 32}}, NEWEST, flags()),
    ({}, VLLM, flags(lora_target_modules=["k_proj", "down_proj"])),
    ({}, "vllm:0.29.0", flags(lora_target_modules=["qkv_proj", "down_proj"])),
    ({"more": HEAD | {"base_model.model.lm_head.base_layer.weight": ("F32", (1000, 512))}}, VLLM, flags()),
    ({}, "lmi:29.0.0", {"OPTION_ENABLE_LORA": "true"}),
]


@pytest.mark.parametrize(("options", "engine", "env"), SOUND)
def test_a_sound_adapter_passes(small, tmp_path, options, engine, env):
    assert checked(small, write_adapter(tmp_path / "adapter", **options), engine=engine, env=env).errors == []


def test_by_default_vllm_is_judged_with_lora_on_and_room_for_each_adapter(small, tmp_path):
    adapters = [write_adapter(tmp_path / str(rank), r=rank) for rank in (8, 48)]
    options = [word for folder in adapters for word in ("--adapter", folder)]
    report = json.loads(command("check", small, *options, "--quick", "--json").stdout)
    assert (report["verdict"], "--enable-lora --max-lora-rank 64" in report["launch"]["command"]) == ("pass", True)
    with pytest.raises(TunegateError, match="only for vLLM and LMI"):
        checked(small, adapters[0], engine="tgi")


def test_each_adapter_that_the_flag_names_is_judged_or_listed(tmp_path):
    model = sparse.build(tmp_path / "model", SMALL)
    write_adapter(model / "inside", use_dora=True)
    sound = write_adapter(tmp_path / "sound")
    named = [f"a={sound}", {"name": "b", "path": "/opt/ml/model/inside"}, "c=/elsewhere/c", "d=/opt/ml/model/lost"]
    report = checked(model, env=flags(lora_modules=named))
    assert {finding.subject for finding in report.errors} == {"use_dora", "adapter_config.json and 1 more"}
    assert any("/elsewhere/c" in line for line in report.not_checked)
    for env, words in [
        ({"SM_VLLM_LORA_MODULES": f"a={sound}"}, "Add --enable-lora"),
        (flags(lora_modules="a"), "NAME=PATH"),
    ]:
        assert words in str(*checked(model, env=env).errors)


def test_the_files_beside_an_adapter_are_never_read(small, tmp_path):
    adapter = write_adapter(tmp_path / "adapter")
    sparse.write_tokenizer(adapter)
    assert checked(small, adapter, env=flags()).findings == []
    sparse.write_tokenizer(adapter, template="Chat: " + sparse.TEMPLATE, words=5)
    assert rules(checked(small, adapter, env=flags())) == {UNAPPLIED, "shards.adapter-part"}
    assert checked(small, adapter, env=flags(chat_template="/a/t.jinja", tokenizer="/a")).findings == []


def test_an_untrained_adapter_is_found_by_its_values(exported, tmp_path):
    report = check_model(exported, adapters=[write_adapter(tmp_path / "adapter")], engine=VLLM)
    assert any("still zero" in finding.message for finding in report.errors)


def test_lora_needs_a_class_that_takes_it_and_memory_for_its_slots(small, tmp_path):
    neox = sparse.build(tmp_path / "neox", SMALL, **typed("gpt_neox", "GPTNeoXForCausalLM", num_key_value_heads=None))
    assert "takes no adapters" in str(*checked(neox, env=flags()).errors)
    sizes = [
        checked(small, gpu_memory="24GiB", env=env).memory for env in ({}, flags(max_loras="64", max_lora_rank="512"))
    ]
    # The seven modules of each of two layers have 8,192 inputs and outputs together.
    assert sizes[1].weights_gib - sizes[0].weights_gib == pytest.approx(64 * 512 * 2 * 8192 * 2 / 2**30, abs=0.01)


FUSED = ["model.layers.0.mlp.experts", "model.layers.0.mlp.experts.base_layer"]
SEEING = "model.language_model.layers.1.self_attn.q_proj"
TOWER = "model.visual.blocks.0.attn.qkv"
# the model, the adapted modules, and what 0.30 and the newest version do with them
PLACES = [
    ("Qwen3 MoE", FUSED, ["refused"] * 2),
    ("gpt-oss", FUSED, [None] * 2),
    ("gpt-oss", FUSED[:1], ["refused"] * 2),
    ("GLM-4", ["model.layers.0.mlp.gate_up_proj"], ["refused"]),
    ("Qwen3.5", [SEEING], [None] * 2),
    ("Qwen3.5", ["model.layers.1.self_attn.q_proj"], ["ignored", None]),
    ("Qwen3.5", [SEEING, TOWER], ["doubtful"] * 2),
    ("Qwen3.5", [TOWER], ["ignored"] * 2),
]


@pytest.mark.parametrize(("name", "modules", "effects"), PLACES)
def test_a_config_and_names_are_enough_to_judge(tmp_path, name, modules, effects):
    base = tiny.checkpoint(current_models.save(tmp_path, name))
    names = [tensor for module in modules for tensor in matrices(module, 1, 1)]
    for engine, effect in zip((VLLM, NEWEST), effects, strict=False):
        setup = read_setup(ServingPlan(engine=engine, env=flags()))
        problems = adapter_problems(LORA | {"target_modules": []}, names, base, setup)
        assert {problem.effect for problem in problems} == {effect} - {None}


def test_the_newest_version_leaves_phi3s_joined_attention_unadapted(tmp_path):
    base = tiny.checkpoint(sparse.build(tmp_path, SMALL, **typed("phi3", "Phi3ForCausalLM", pad_token_id=0)))
    names = matrices("model.layers.0.self_attn.qkv_proj", 1, 1)
    setups = (read_setup(ServingPlan(engine=engine, env=flags())) for engine in (VLLM, NEWEST))
    older, newest = (adapter_problems(LORA | {"target_modules": []}, names, base, setup) for setup in setups)
    assert (older, [problem.effect for problem in newest]) == ([], ["ignored"])


def test_every_recorded_version_has_its_classes_recorded():
    recorded = [name for name in engine_names("vllm") if load_engine(name).record]
    assert recorded
    assert {name.partition(":")[2] for name in recorded} <= recorded_changes().keys()


@pytest.mark.full
@pytest.mark.downloads
@pytest.mark.usefixtures("engines")
@pytest.mark.parametrize("engine", [VLLM, NEWEST])
def test_the_real_loader_blocks_the_same_adapters(tmp_path, engine):
    base = current_models.save(tmp_path / "base", "gpt-oss")
    options = {
        "sound": {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
        "left-out": {"target_modules": ["o_proj"]},
        "half": {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]},
    }
    for name, own in options.items():
        get_peft_model(current_models.build("gpt-oss"), LoraConfig(**own)).save_pretrained(tmp_path / name)
    adapters = [tmp_path / name for name in options]
    env = flags(lora_target_modules=["qkv_proj", "experts"])
    for ask_engine in (False, True):
        report = checked(base, *adapters, engine=engine, env=env, ask_engine=ask_engine)
        blocked = {(name, each.rule) for each in report.errors for name in options if f"/{name}" in each.message}
        assert (blocked, len(report.errors)) == ({("left-out", UNAPPLIED), ("half", REFUSED)}, 2)
    assert "It says" in " ".join(finding.message for finding in report.errors)
    assert [line for line in report.not_checked if "vLLM" in line] == []


def test_an_alternative_does_not_keep_the_dtype_in_which_adapters_are_refused(small, tmp_path):
    report = checked(small, write_adapter(tmp_path / "adapter"), env=flags(dtype="float32"), instance="ml.g5.xlarge")
    assert ["float32" in finding.message for finding in report.errors] == [True]
    assert report.alternatives
    assert [each for each in report.alternatives if "float32" in each.env.values()] == []
