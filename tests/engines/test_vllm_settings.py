"""The fast check for vLLM and LMI, which follows what was recorded from the real engine."""

import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.engines import vllm_verdicts
from support.gates.faults import SMALL
from support.models import sparse
from support.models.tiny import command, rules
from tunegate import check_model, export_model
from tunegate.api.checking import serving_gate
from tunegate.config.validators import known_engine
from tunegate.core.errors import ConfigError
from tunegate.engines.catalog import engine_names, load_engine
from tunegate.engines.families import read_variables
from tunegate.engines.pasted import named_engine, parse_env
from tunegate.engines.plan import GIB, Hardware, ServingPlan
from tunegate.engines.prediction import predict_limits, resolve_plan
from tunegate.engines.recorded import recorded_versions
from tunegate.engines.vllm.flags import container_words
from tunegate.engines.vllm.inside.values import word_kind
from tunegate.model.checkpoint import read_checkpoint
from tunegate.model.storage.files import open_folder
from tunegate.stages.check.subject import Subject
from tunegate.stages.check.validation import Validation

VLLM = "vllm:0.30.0"
LMI = "lmi:29.0.0"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return sparse.build(tmp_path_factory.mktemp("small"), SMALL)


def problems(model, engine, env, **options):
    report = check_model(model, engine=engine, env=env, quick=True, **options)
    return [f"{f.severity} {f.subject}: {f.message} {f.remedy}" for f in report.findings if "variable" in f.rule]


@pytest.mark.filterwarnings("ignore:`rope_scaling` is deprecated")
def test_the_fast_check_agrees_with_real_runs_of_vllm(tmp_path):
    assert [name for name, *_ in vllm_verdicts.disagreements(vllm_verdicts.RUNS, tmp_path)] == []


def test_each_recorded_version_is_an_engine():
    assert recorded_versions("vllm")[:3] == ["0.28.0", "0.29.0", "0.30.0"]
    assert all(load_engine(f"vllm:{version}").record for version in recorded_versions("vllm"))
    assert engine_names("vllm")[-1] == f"vllm:{recorded_versions('vllm')[-1]}"


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"SM_VLLM_MAX_MODEL_LENGTH": 9}, "Did you mean SM_VLLM_MAX_MODEL_LEN?"),
        ({"SM_VLLM_MAX_TOTAL_TOKENS": 9}, "Did you mean SM_VLLM_MAX_MODEL_LEN?"),
        ({"SM_VLLM_NUM_GPUS": 1}, "Did you mean SM_VLLM_TENSOR_PARALLEL_SIZE?"),
        ({"SM_VLLM_MAX_NUM": 1}, "SM_VLLM_MAX_NUM_BATCHED_TOKENS or"),
        ({"SM_VLLM_FROBNICATE": 1}, "Remove it"),
        ({"SM_VLLM_MAX_LORA_RANK": 24}, "16 or"),
        ({"SM_VLLM_SEED": "0.5"}, "a whole number"),
        ({"SM_VLLM_SPECULATIVE_CONFIG": "{'method': 'ngram'}"}, "JSON"),
        ({"SM_VLLM_ENABLE_AUTO_TOOL_CHOICE": True, "SM_VLLM_TOOL_CALL_PARSER": "llama3"}, "llama3_json"),
        ({"SM_VLLM_ENABLE_AUTO_TOOL_CHOICE": True}, "SM_VLLM_TOOL_CALL_PARSER too"),
        ({"SM_VLLM_ENFORCE_EAGER": 0}, "turns it on"),
        ({"SM_VLLM_LOAD_FORMAT": "dummy"}, "random weights"),
        ({"SM_VLLM_CHAT_TEMPLATE": "/opt/ml/model/chat.jinja"}, "not among the model's files"),
    ],
)
def test_a_refused_variable_gets_its_cause_and_a_suggestion(small, env, words):
    (problem,) = problems(small, VLLM, env)
    assert problem.startswith("error")
    assert words in problem


@pytest.mark.parametrize(
    "env",
    [
        {"SM_VLLM_FROBNICATE": False, "SM_VLLM_QUANTIZATION": False},
        {"SM_VLLM_NO_ENABLE_PREFIX_CACHING": True, "SM_VLLM_ENFORCE_EAGER": ""},
        {"SM_VLLM_LORA_MODULES": '{"name": "a", "path": "b"} {"name": "c", "path": "d"}'},
        {"SM_VLLM_ALLOWED_ORIGINS": '["a", "b"]', "SM_VLLM_CUDAGRAPH_CAPTURE_SIZES": "[1, 2]"},
        {
            "SM_VLLM_ENABLE_AUTO_TOOL_CHOICE": True,
            "SM_VLLM_TOOL_CALL_PARSER": "own",
            "SM_VLLM_TOOL_PARSER_PLUGIN": "p.py",
        },
        {"SM_VLLM_CHAT_TEMPLATE": "/vllm-workspace/examples/chat.jinja", "SM_VLLM_MAX_MODEL_LEN": "4K"},
    ],
)
def test_variables_that_the_engine_takes_pass(small, env):
    assert problems(small, VLLM, env) == []


def test_an_abbreviated_flag_decides_its_setting(small):
    assert read_variables(load_engine(VLLM), {"SM_VLLM_TENSOR_PAR": "4"})[:2] == ({"shards": 4}, ())
    report = check_model(small, engine=VLLM, env={"SM_VLLM_MAX_MODEL": 9000}, quick=True)
    assert [(f.rule, f.subject) for f in report.errors] == [("shards.token-limits", "SM_VLLM_MAX_MODEL")]


def test_only_the_plain_image_splits_a_list():
    env = {"SM_VLLM_SERVED_MODEL_NAME": '["a", "b"]'}
    assert [*container_words(load_engine(VLLM), env).values()] == [["--served-model-name", "a", "b"]]
    assert [*container_words(load_engine("vllm:0.29.0"), env).values()] == [["--served-model-name", '["a", "b"]']]


def test_flags_of_a_version_without_a_record_are_listed_as_not_checked(small):
    report = check_model(small, engine="vllm:0.27.1", env={"SM_VLLM_FROBNICATE": 1}, quick=True)
    assert "SM_VLLM_FROBNICATE (the flags of vllm:0.27.1 are not recorded)" in report.not_checked


@given(st.text("0123456789.+-_e ", max_size=6))
def test_a_word_is_a_whole_number_exactly_if_python_reads_it_as_one(word):
    try:
        is_whole = int(word) is not None
    except ValueError:
        is_whole = False
    assert (word_kind(word) == "a whole number") == is_whole


LINE = """vllm serve meta-llama/Llama-3.1-8B -tp 2 --max_model_len=4096 --no-enable-prefix-caching -O2 \\
  --served-model-name a b --hf-overrides '{"x": 1}' --speculative-config.method ngram --swap-space 4"""
VARIABLES = {
    "SM_VLLM_TENSOR_PARALLEL_SIZE": "2",
    "SM_VLLM_MAX_MODEL_LEN": "4096",
    "SM_VLLM_NO_ENABLE_PREFIX_CACHING": "true",
    "SM_VLLM_OPTIMIZATION_LEVEL": "2",
    "SM_VLLM_SERVED_MODEL_NAME": '["a", "b"]',
    "SM_VLLM_HF_OVERRIDES": '{"x": 1}',
    "SM_VLLM_SPECULATIVE_CONFIG": '{"method": "ngram"}',
    "SM_VLLM_SWAP_SPACE": "4",
}
WORDS = shlex.split(LINE.replace("\\\n", " "))[2:]


@pytest.mark.parametrize(
    "text",
    [
        LINE,
        f"$ {LINE} --port $PORT > server.log 2>&1 &",
        f"python -m vllm.entrypoints.openai.api_server {shlex.join(WORDS)}",
        f"docker run --rm --shm-size 8g -p 80:8000 vllm/vllm-openai:v0.30.0 {shlex.join(WORDS)}",
        f"services:\n  llm:\n    image: vllm/vllm-openai:v0.30.0\n    command: {json.dumps(WORDS)}",
    ],
)
def test_a_pasted_command_gives_the_variables_that_pass_the_same_flags(small, text):
    assert named_engine([text]).startswith("vllm:")
    assert parse_env([text], load_engine(VLLM)) == VARIABLES
    (problem,) = problems(small, VLLM, VARIABLES)
    assert "SM_VLLM_SWAP_SPACE" in problem


def test_a_pasted_switch_with_a_value_is_refused_as_vllm_would():
    with pytest.raises(ConfigError, match="a word follows a switch"):
        parse_env(["vllm serve some/model --enforce-eager false"], load_engine(VLLM))


def test_the_report_gives_the_variables_and_the_command(small):
    done = command("check", small, "--quick", "--json", "--engine=vllm", "--gpus=2", "--env=SM_VLLM_MAX_MODEL_LEN=99")
    report = json.loads(done.stdout)
    env = {"SM_VLLM_MAX_MODEL_LEN": "99", "SM_VLLM_TENSOR_PARALLEL_SIZE": "2", "SM_VLLM_MODEL": str(small)}
    flags = f"{small} --max-model-len 99 --tensor-parallel-size 2"
    assert report["launch"] == {"env": env, "command": f"vllm serve {flags}"}
    assert report["asked_engine"] is False
    assert flags in done.stderr


REPAIRED = {
    "llama-use-cache-null": "shards.config-field",
    "qwen2-float-length": "shards.config-field",
    "mistral3": "shards.config-field",
    "qwen3_5_text-seeing-name": "shards.config-field",
    "qwen3-yarn-by-hand": "shards.config-reading",
    "deepseek_v3-no-topk-method": "shards.config-key",
    "lfm2-no-conv-dim": "shards.config-key",
}
UNREPAIRED = {"gemma3-no-processor": "hygiene.processor", "qwen3_moe-two-experts": "shards.experts"}


@pytest.mark.filterwarnings("ignore:`rope_scaling` is deprecated")
@pytest.mark.parametrize(("case", "rule"), REPAIRED.items())
def test_export_repairs_a_config_that_vllm_refuses_or_misreads(tmp_path, case, rule):
    model = vllm_verdicts.build(vllm_verdicts.CASES[case], tmp_path / "model")
    assert rules(check_model(model, engine=VLLM, quick=True), "error") == {rule}
    export_model(model, tmp_path / "out", engine=VLLM)
    assert check_model(tmp_path / "out", engine=VLLM, quick=True).errors == []


@pytest.mark.parametrize(
    "case", ["gemma4_text", "qwen3_moe-fused-experts", "qwen3_5_text-language-model-names", "qwen3_5"]
)
def test_an_export_of_what_vllm_loads_still_passes(tmp_path, case):
    export_model(vllm_verdicts.build(vllm_verdicts.CASES[case], tmp_path / "model"), tmp_path / "out", engine=VLLM)
    assert check_model(tmp_path / "out", engine=VLLM, quick=True).errors == []
    assert {path.name for path in (tmp_path / "out").iterdir()} >= vllm_verdicts.CASES[case]["files"].keys()


@pytest.mark.parametrize(("case", "rule"), [*UNREPAIRED.items(), ("qwen3_next", "shards.linear-heads")])
def test_the_rule_that_blocks_is_the_one_for_the_cause(tmp_path, case, rule):
    model = vllm_verdicts.build(vllm_verdicts.CASES[case], tmp_path / "model")
    assert rules(check_model(model, engine=VLLM, shards=4, quick=True), "error") == {rule}


def test_lmi_is_named_by_its_own_version_or_by_the_sdks():
    assert {known_engine(name) for name in ("lmi", "LMI:29", "lmi:0.38.0")} == {LMI}
    assert named_engine(["image: djl-inference:0.36.0-lmi28.0.0-cu130"]) == "lmi:28.0.0"
    assert load_engine(LMI).core == "vllm:0.28.0"
    assert load_engine(LMI).architectures == load_engine("vllm:0.28.0").architectures


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (
            {"OPTION_MAX_MODEL_LENGTH": 9},
            "warning OPTION_MAX_MODEL_LENGTH: lmi:29.0.0 ignores this variable. Use OPTION_MAX_MODEL_LEN.",
        ),
        ({"SM_VLLM_MAX_MODEL_LEN": 9}, "Use OPTION_MAX_MODEL_LEN."),
        ({"OPTION_TENSOR_PARALLEL_SIZE": 2}, "error OPTION_TENSOR_PARALLEL_SIZE"),
        ({"OPTION_MAX_NUM_SEQS": 64}, "OPTION_MAX_ROLLING_BATCH_SIZE is 32"),
        ({"OPTION_PIPELINE_PARALLEL_DEGREE": 2}, "no pipeline parallelism"),
        ({"PIPELINE_PARALLEL_DEGREE": 2}, "no pipeline parallelism"),
        ({"CUDA_MEMORY_FRACTION": 2}, "error CUDA_MEMORY_FRACTION"),
        ({"OPTION_DTYPE": "half"}, "error OPTION_DTYPE"),
        ({"OPTION_KV_CACHE_DTYPE": "int8"}, "error OPTION_KV_CACHE_DTYPE"),
        ({"OPTION_MAX_LORA_RANK": 24}, "error OPTION_MAX_LORA_RANK"),
        ({"OPTION_ENFORCE_EAGER": 1}, "true or false"),
        ({"OPTION_ENABLE_AUTO_TOOL_CHOICE": True, "OPTION_TOOL_CALL_PARSER": "llama3"}, "llama3_json"),
    ],
)
def test_lmi_refuses_or_drops_these_options(small, env, words):
    (problem,) = problems(small, LMI, env, instance="ml.g5.12xlarge")
    assert words in problem


@pytest.mark.parametrize(
    ("env", "shards"),
    [
        ({"SM_NUM_GPUS": 2}, 2),
        ({"SM_NUM_GPUS": "max"}, 4),
        ({"SM_NUM_GPUS": 3, "TENSOR_PARALLEL_DEGREE": 2}, 2),
        ({"TENSOR_PARALLEL_DEGREE": 3, "OPTION_TENSOR_PARALLEL_DEGREE": 1}, 1),
        ({"SM_NUM_GPUS": 3, "OPTION_TENSOR_PARALLEL_DEGREE": "max"}, 4),
    ],
)
def test_lmi_reads_the_shards_under_three_names(small, env, shards):
    report = check_model(small, engine=LMI, env=env, instance="ml.g5.12xlarge", quick=True)
    assert (report.findings, {report.launch.env[name] for name in env}) == ([], {str(shards)})


def test_lmi_is_blocked_by_shards_under_the_name_of_tgi(small):
    report = check_model(small, engine=LMI, env={"SM_NUM_GPUS": 3}, instance="ml.g5.12xlarge", quick=True)
    assert "shards.attention-heads" in rules(report, "error")


@pytest.mark.parametrize("name", ["SM_VLLM_DISABLE_AUTO_TOOL_CHOICE", "SM_VLLM_NO_ENABLE_AUTO_TOOL_CHOICE"])
def test_a_newer_vllm_takes_both_opposites_of_a_switch(small, name):
    assert problems(small, "vllm:0.33.0", {name: True}) == []


def test_the_command_leaves_out_a_word_that_only_the_container_has_room_for(small):
    report = check_model(small, engine=VLLM, env={"SM_VLLM_ENFORCE_EAGER": 1}, quick=True)
    assert report.launch.command == f"vllm serve {small} --enforce-eager --tensor-parallel-size 1"


def test_lmi_takes_its_own_spellings_and_uses_every_gpu(small):
    env = {"OPTION_DTYPE": "bf16", "OPTION_TENSOR_PARALLEL_DEGREE": "max", "OPTION_ENABLE_PREFIX_CACHING": False}
    env |= {"OPTION_ASYNC_MODE": True, "OPTION_QUANTIZE": "", "OPTION_ENABLE_AUTO_TOOL_CHOICE": False}
    report = check_model(small, engine=LMI, env=env, instance="ml.g5.12xlarge", quick=True)
    assert report.findings == []
    assert report.launch.env["OPTION_TENSOR_PARALLEL_DEGREE"] == "4"


def test_serving_properties_win_over_variables_and_can_be_pasted(tmp_path):
    model = sparse.build(tmp_path / "model", SMALL)
    text = '# Mine\r\nengine=Python\r\noption.tensor_parallel_degree = 3\r\noption.hf_overrides={"a": 1}\r\n'
    (model / "serving.properties").write_text(text)
    report = check_model(model, engine=LMI, env={"OPTION_TENSOR_PARALLEL_DEGREE": 2}, quick=True)
    assert "shards.attention-heads" in rules(report, "error")
    assert named_engine([text]) == "lmi:"
    pasted = parse_env([str(model / "serving.properties")], load_engine(LMI))
    assert pasted.items() >= {"OPTION_TENSOR_PARALLEL_DEGREE": "3", "OPTION_HF_OVERRIDES": '{"a": 1}'}.items()


@pytest.mark.parametrize(
    "text",
    [
        "CUDA_VISIBLE_DEVICES=0 nohup vllm serve m --max-model-len 99 &",
        "#!/bin/sh\n# It's mine.\nvllm serve m --max-model-len 99\necho done",
        "vllm serve m --max-model-len 99; echo done",
        "vllm serve m --chat-template '<s>{{ x }}; y' \n  --max-model-len 99 | tee log",
        "docker run vllm/vllm-openai@sha256:abc --model m --max-model-len 99",
        "llm:\n  entrypoint: vllm serve m\n  command: [--served-model-name, my model, --max-model-len, 99]",
    ],
)
def test_the_flags_are_found_in_a_script_or_a_service(text):
    env = parse_env([text], load_engine(VLLM))
    assert env["SM_VLLM_MAX_MODEL_LEN"] == "99"
    assert env.get("SM_VLLM_SERVED_MODEL_NAME", "my model") == "my model"
    assert env.get("SM_VLLM_CHAT_TEMPLATE", "<s>{{ x }}; y") == "<s>{{ x }}; y"


def test_a_pasted_flag_with_several_values_passes_on_an_image_without_lists(small):
    env = parse_env(["vllm serve m --cudagraph-capture-sizes 1 2 4"], load_engine("vllm:0.29.0"))
    assert problems(small, "vllm:0.29.0", env) == []


@pytest.mark.parametrize(
    "env", [{"SM_VLLM_API_KEY": "S3cr$et"}, {"SM_VLLM_APIKEY": "S3cret"}, {"SM_VLLM_API_KEY": "S3crxxx"}]
)
def test_no_key_reaches_the_launch_settings(small, env):
    assert "S3cr" not in json.dumps(check_model(small, engine=VLLM, env=env, quick=True).to_dict())


def test_no_alternative_keeps_a_misspelt_flag(small):
    report = check_model(small, engine=VLLM, env={"SM_VLLM_ENFORCE_EAGR": True}, quick=True)
    assert report.alternatives
    assert [option for option in report.alternatives if "SM_VLLM_ENFORCE_EAGR" in option.env] == []


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096, "rope_theta": 1e6}


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("engine", "keys", "context"),
    [
        (VLLM, {"model_max_length": 16384}, 16384),
        (VLLM, {"model_max_length": 1024}, 1024),
        (VLLM, {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, 8192),
        (VLLM, {"rope_parameters": YARN}, 4096),
        ("vllm:0.29.0", {"rope_parameters": YARN}, 16384),
    ],
)
def test_the_context_is_that_which_vllm_derives_from_the_language_model(tmp_path, is_nested, engine, keys, context):
    text = {"model_type": "llama", "max_position_embeddings": 4096, **keys}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llava", "text_config": text} if is_nested else text)
    )
    limits = predict_limits(read_checkpoint(open_folder(tmp_path)), ServingPlan(engine=engine))
    assert (limits.total_tokens, limits.bounds[-1].most_tokens) == (context, context)


def test_a_vanishing_share_of_the_memory_is_too_little(small):
    report = check_model(small, engine=VLLM, env={"SM_VLLM_GPU_MEMORY_UTILIZATION": "1e-99"}, gpu_memory=24, quick=True)
    assert [finding.rule.partition(".")[0] for finding in report.errors] == ["memory"]


def test_alternatives_are_judged_for_the_old_gpu_of_this_machine(small):
    model = read_checkpoint(open_folder(small))
    old_gpu = Hardware(gpus=1, gpu_memory_bytes=16 * GIB, capability=7.5)
    plan = resolve_plan(model, VLLM, old_gpu, env={"SM_VLLM_DTYPE": "bfloat16"})
    report = Validation(Subject(model), serving_gate(())).report(plan)
    assert [finding.message.endswith("the GPU has 7.5.") for finding in report.errors] == [True]
    here = [each.env for each in report.alternatives if each.instance is None]
    assert here
    assert not any("SM_VLLM_DTYPE" in env for env in here)


def test_replicas_need_gpus_and_overrides_may_extend_the_context(small):
    replicated = check_model(small, engine=VLLM, env={"SM_VLLM_DATA_PARALLEL_SIZE": 4}, gpus=2, quick=True)
    assert rules(replicated, "error") == {"shards.gpu-count"}
    env = {"SM_VLLM_HF_OVERRIDES": '{"max_position_embeddings": 131072}', "SM_VLLM_MAX_MODEL_LEN": 100000}
    extended = check_model(small, engine=VLLM, env=env | {"SM_VLLM_GPU_MEMORY_UTILIZATION": "9e-1"}, quick=True)
    assert extended.errors == []
    too_long = check_model(small, engine=VLLM, env=env | {"SM_VLLM_MAX_MODEL_LEN": 200000}, quick=True)
    assert [finding.remedy for finding in too_long.errors] == ["Lower it to 131072."]
