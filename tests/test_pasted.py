"""`--env` reads variables pasted from notebooks, Compose files, docker commands and .env files."""

import json
import shlex

import pytest
from faults import TOKEN
from hypothesis import given
from hypothesis import strategies as st

from tunegate.core.errors import ConfigError
from tunegate.engines.catalog import load_engine
from tunegate.engines.pasted import named_engine, parse_env

TGI = load_engine("tgi:3.3.6")
MEANT = {"NUM_SHARD": "4", "MAX_TOTAL_TOKENS": "4096", "SHARDED": "true"}
FORMS = {
    "one by one": ["NUM_SHARD=4", "MAX_TOTAL_TOKENS=4096", "SHARDED=true"],
    "spaced and quoted": ["NUM_SHARD = 4", 'MAX_TOTAL_TOKENS="4096"', " SHARDED='true' "],
    "on one line": ["NUM_SHARD=4 MAX_TOTAL_TOKENS=4096 SHARDED=true"],
    "with commas": ["NUM_SHARD=4,MAX_TOTAL_TOKENS=4096, SHARDED=true"],
    "the later wins": ["NUM_SHARD=8", "NUM_SHARD=4 MAX_TOTAL_TOKENS=4096 SHARDED=true"],
    "a .env file's text": [
        "# the user's\r\nexport NUM_SHARD=4\r\n\r\nMAX_TOTAL_TOKENS=4096 # long\r\nSHARDED=true\r\n"
    ],
    "a fenced block": ["```yaml\nenvironment:\n  NUM_SHARD: 4\n  MAX_TOTAL_TOKENS: 4096\n  SHARDED: true\n```"],
    "JSON": ['{"NUM_SHARD": 4, "MAX_TOTAL_TOKENS": "4096", "SHARDED": true}'],
    "curly quotes": ["{\u201cNUM_SHARD\u201d: 4, \u2018MAX_TOTAL_TOKENS\u2019: 4096, 'SHARDED': True}"],
    "lines of a dict": ["'NUM_SHARD': json.dumps(4),", '"MAX_TOTAL_TOKENS": "4096",  # all', "'SHARDED': 'true'"],
    "a notebook cell": [
        """%pip install sagemaker
        import json
        number_of_gpu = 4
        config = {
          'NUM_SHARD': json.dumps(number_of_gpu), # Number of GPUs
          'MAX_TOTAL_TOKENS': str(4 * 1024),
        }
        config["SHARDED"] = json.dumps(True)
        """
    ],
    "the Hub's snippet": [
        "try:\n\trole = get()\nexcept ValueError:\n\trole = None\nhub = {\n\t'NUM_SHARD': json.dumps(4),\n}\n"
        "hub.update(MAX_TOTAL_TOKENS='4096', SHARDED='true')"
    ],
    "a call": ["model = HuggingFaceModel(role=role, env=dict(NUM_SHARD='4', MAX_TOTAL_TOKENS='4096', SHARDED='true'))"],
    "an argument": ["env={'NUM_SHARD': '4', 'MAX_TOTAL_TOKENS': '4096', 'SHARDED': 'true'},"],
    "lines of a Compose list": ["- NUM_SHARD=4", '  - "MAX_TOTAL_TOKENS=4096"', "- SHARDED=true"],
    "lines of a Compose mapping": ["NUM_SHARD: 4", 'MAX_TOTAL_TOKENS: "4096"', "SHARDED: true"],
    "an indented block": [
        "    environment:\n      NUM_SHARD: ${GPUS:-4}\n      MAX_TOTAL_TOKENS: 4096\n      SHARDED: true"
    ],
    "a block whose first line lost its indent": ["- NUM_SHARD=4\n      - MAX_TOTAL_TOKENS=4096\n      - SHARDED=true"],
    "a mapping whose first line lost its indent": ["NUM_SHARD: 4\n      MAX_TOTAL_TOKENS: 4096\n      SHARDED: true"],
    "a Compose file": [
        """services:
  web: {image: nginx, environment: [NUM_SHARD=9]}
  tgi:
    image: ghcr.io/huggingface/text-generation-inference:3.1.0
    environment:
      - SHARDED=true
    command: >
      --num-shard 4 --max-total-tokens=4096
    ports: ["8080:80"]
"""
    ],
    "a Compose command as a list": [
        'image: tgi\ncommand: ["--num-shard", "4", "--max-total-tokens", 4096, "--sharded", "true"]'
    ],
    "docker run": [
        "docker run --gpus all -e NUM_SHARD=4 \\\n --env SHARDED=true -p 8080:80 tgi:3.3.6 --max-total-tokens 4096"
    ],
}


@pytest.mark.parametrize("arguments", FORMS.values(), ids=FORMS)
def test_a_pasted_form_gives_the_plain_result(arguments):
    assert parse_env(arguments, TGI) == MEANT


def test_a_file_is_read(tmp_path):
    (tmp_path / ".env").write_text(FORMS["a .env file's text"][0], encoding="utf-8-sig")
    assert parse_env([".env"], TGI) == MEANT


def test_an_empty_file_is_called_that(tmp_path):
    (tmp_path / ".env").touch()
    with pytest.raises(ConfigError, match="sets no variable"):
        parse_env([".env"], TGI)


def test_a_value_stays_whole():
    values = {"CUDA_GRAPHS": "1,2,4", "SM_VLLM_HF_OVERRIDES": '{"a": 1}', "EMPTY": "", "NOTE": "it's #1: a b"}
    assert parse_env([f"{name}={value}" for name, value in values.items()], TGI) == values


def test_flags_are_the_engines_own():
    parsed = parse_env(
        ["vllm serve m --tensor-parallel-size 2 --trust-remote-code --max-model-len -1"], load_engine("vllm:0.29.0")
    )
    assert list(parsed.items()) == [
        ("SM_VLLM_TENSOR_PARALLEL_SIZE", "2"),
        ("SM_VLLM_TRUST_REMOTE_CODE", "true"),
        ("SM_VLLM_MAX_MODEL_LEN", "-1"),
    ]


def test_dockers_choice_of_gpus_and_its_image_are_read():
    line = "docker run --gpus '\"device=2,3\"' ghcr.io/huggingface/text-generation-inference:1.4.0 --max-model-len 9"
    compose = (
        "image: vllm/vllm-openai:v0.14.0\ncommand: -tp 2\ndeploy: {resources: {reservations: {devices: [count: 2]}}}"
    )
    notebook = 'image = get_huggingface_llm_image_uri("huggingface", version="2.0.2")'
    assert parse_env([line], TGI) == {"CUDA_VISIBLE_DEVICES": "2,3", "SM_VLLM_MAX_MODEL_LEN": "9"}
    assert parse_env([compose], TGI) == {"CUDA_VISIBLE_DEVICES": "0,1", "SM_VLLM_TENSOR_PARALLEL_SIZE": "2"}
    engines = [named_engine([text]) for text in (line, compose, notebook, "SM_VLLM_MODEL=x")]
    assert engines == ["tgi:1.4.0", "vllm:0.14.0", "tgi:2.0.2", None]


def test_a_value_from_elsewhere_is_asked_for():
    pasted = "{'SM_NUM_GPUS': json.dumps(number_of_gpu), 'HF_MODEL_ID': model_id, 'HF_TOKEN': os.environ['T']}"
    with pytest.raises(ConfigError, match="Add --env SM_NUM_GPUS=VALUE"):
        parse_env([pasted], TGI)
    assert parse_env([pasted, "SM_NUM_GPUS=2"], TGI)["SM_NUM_GPUS"] == "2"


@pytest.mark.parametrize("text", ["", "NUM_SHARD", TOKEN, f"{{'HF_TOKEN': '{TOKEN}'", f"a: [{TOKEN}", "{'a':" * 5000])
def test_what_cannot_be_read_is_refused_without_being_quoted(text):
    with pytest.raises(ConfigError) as refusal:
        parse_env([text], TGI)
    assert TOKEN not in str(refusal.value)


NAMES = st.from_regex(r"X_[A-Z_]{1,6}", fullmatch=True)


@given(st.dictionaries(NAMES, st.text("ab1 ,.:/-#=", max_size=8).map(str.strip), min_size=1, max_size=4))
def test_every_spelling_of_the_same_variables_agrees(variables):
    spellings = [
        json.dumps(variables),
        f"hub = {variables!r}",
        "\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
        "environment:\n" + "".join(f"  {name}: {json.dumps(value)}\n" for name, value in variables.items()),
    ]
    assert [parse_env([text], TGI) for text in spellings] == [variables] * 4


@given(st.text("AB_=:-{}[]'\"\n ,#$\\(1)\x00", max_size=25))
def test_any_text_is_read_or_refused(text):
    try:
        parsed = parse_env([text], TGI)
    except ConfigError:
        return
    assert all(type(part) is str for pair in parsed.items() for part in pair)
