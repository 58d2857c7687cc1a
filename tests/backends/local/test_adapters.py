"""`serve.adapter`: what the plan makes of it, and several pipelines' adapters on one real vLLM."""

import json
import os
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path

import openai
import psutil
import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from support.engines.cpu_vllm import CPU_SETTINGS
from support.models import tiny
from support.models.tiny import command
from support.running.local_releases import kill_everything, steady_client
from support.running.runs import blocked_by, leftovers, wait_for
from support.standin import vllm_server
from tunegate.backends.local import servers
from tunegate.core.errors import ConfigError, GateBlocked
from tunegate.core.system import loopback
from tunegate.pipeline.backend_choice import load_pipeline
from tunegate.pipeline.plan.planning import make_plan
from tunegate.pipeline.plan.unmerged_plan import RECOMMENDATION
from tunegate.store.local_releases import Releases, releases_file
from tunegate.store.runs import run_folder

ON_VLLM = ("serve.backend=vllm", "train.device=cpu")
UNMERGED = (*ON_VLLM, "serve.adapter=true")


@pytest.fixture
def planned(base, tmp_path, monkeypatch):
    folder = tmp_path / "machine"
    monkeypatch.setenv("TUNEGATE_VLLM_PYTHON", str(vllm_server.install(folder, gpus=1)))
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    path = tiny.write_pipeline(tmp_path, base, ranks=1)
    return lambda *settings: make_plan(load_pipeline(path, settings), path)


def test_pipelines_get_one_plan_if_they_can_share_a_server(planned, taught):
    first = planned(*UNMERGED)
    assert (first.report.errors, first.serving.env["SM_VLLM_ENABLE_LORA"]) == ([], "true")
    assert planned(*UNMERGED, "name=other", "data.system=Be brief.", "train.lora.r=32").serving == first.serving
    assert planned(*UNMERGED, f"model={taught['old news']}").serving != first.serving
    assert RECOMMENDATION not in first.release_notes


@pytest.mark.parametrize("option", ["use_dora=true", "modules_to_save=[norm]", "rank_pattern={q_proj: 4}"])
def test_an_adapter_that_vllm_would_not_apply_is_refused_before_training(planned, option):
    errors = planned(*UNMERGED, f"train.lora.{option}").report.errors
    assert errors
    assert all(error.rule.startswith("shards.adapter-") and "emove serve.adapter" in error.remedy for error in errors)
    merged = planned(*ON_VLLM, f"train.lora.{option}")
    assert (merged.report.errors, RECOMMENDATION in merged.release_notes) == ([], False)


def test_adapters_are_recommended_only_where_two_models_do_not_fit(planned):
    assert RECOMMENDATION in planned(*ON_VLLM).release_notes
    assert RECOMMENDATION not in planned(*ON_VLLM, "serve.env.SM_VLLM_GPU_MEMORY_UTILIZATION=0.4").release_notes
    with pytest.raises(ConfigError, match="is a whole model"):
        planned(*UNMERGED, "data=null", "train={}")


def pipeline(base, port, name, answer):
    folder = Path(name).absolute()
    folder.mkdir(exist_ok=True)
    tiny.write_rows(folder / "rows.jsonl", [row | {"completion": answer} for row in tiny.ROWS])
    env = CPU_SETTINGS | {"SM_VLLM_MAX_MODEL_LEN": 128}
    settings = {
        "name": name,
        "model": str(base),
        "data": {"train": "rows.jsonl", "system": f"For {name}."},
        "train": {"sft": {"learning_rate": 1e-2, "max_steps": 40, "per_device_train_batch_size": 4}},
        "quality": {"regression": "warn"},
        "gate": {"waivers": [{"rule": "data.answers-kept", "reason": "Each release has its own answer."}]},
        "serve": {"backend": "vllm", "adapter": True, "port": port, "key_variable": f"{name.upper()}_KEY", "env": env},
    }
    (folder / "tunegate.yaml").write_text(json.dumps(settings))
    return folder / "tunegate.yaml"


def engines(home):
    return [line for line in leftovers(home) if " serve " in line]


@pytest.mark.full
@pytest.mark.downloads
@pytest.mark.timeout(2400)
def test_three_pipelines_serve_adapters_from_one_real_vllm(real_vllm, tmp_path, home, monkeypatch):
    base = tiny.save_model(tmp_path / "base", hidden_size=128)
    port = loopback.available_port()
    url = f"http://127.0.0.1:{port}"
    first = {"north": "all go", "south": "no status", "west": "unit go"}
    for name in first:
        monkeypatch.setenv(f"{name.upper()}_KEY", f"{name}-secret")

    def release(name, answer, *settings):
        return tiny.run_stages(pipeline(base, port, name, answer), *settings).record

    def ask(name, key=None, **options):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or f"{name}-secret", max_retries=0, timeout=400)
        messages = [{"role": "user", "content": tiny.ROWS[7]["prompt"]}]
        reply = client.chat.completions.create(**{"model": name, "messages": messages, "temperature": 0} | options)
        assert reply.model == name
        return reply.choices[0].message.content

    runs = [release(name, answer) for name, answer in first.items()]
    assert {name: ask(name) for name in first} == first
    assert len(engines(home)) == 1
    assert runs[1].metrics.answers["exact"]["served"] == runs[1].metrics.answers["exact"]["tuned"] == 1
    print("seconds in the serve stage:", [run.stage_seconds["serve"] for run in runs])
    with pytest.raises(openai.NotFoundError):
        ask("south", "north-secret")
    for fault in ({"messages": []}, {"max_tokens": -1}, {"messages": [{"role": "user", "content": "word " * 60_000}]}):
        with pytest.raises(openai.BadRequestError):
            ask("north", **fault)

    with ExitStack() as stack:
        heard = {
            name: stack.enter_context(steady_client(url, model=name, key=f"{name}-secret", pause=0.5)) for name in first
        }
        again = release("north", "systems go")
        release("west", "all systems")
        with monkeypatch.context() as patched, pytest.raises(GateBlocked, match="is-this-adapter"):  # noqa: PT012
            # The engine is given the live adapter under the candidate's name.
            live = str(Releases.load("south").live.adapter_folder)

            def post(address, body, seconds, real=servers._post):
                return real(address, body | ({"lora_path": live} if "lora_path" in body else {}), seconds)

            patched.setattr(servers, "_post", post)
            release("south", "status go")
        assert command("rollback", "west").returncode == 0
    print({name: len(answers) for name, answers in heard.items()})
    assert {name: [answer for answer, _ in groupby(answers)] for name, answers in heard.items()} == {
        "north": ["all go", "systems go"],
        "south": ["no status"],
        "west": ["unit go", "all systems", "unit go"],
    }
    # The live model was evaluated as its adapter on the loaded base. Without the adapter it would have the base's loss.
    job = json.loads((run_folder("north", again.run_id) / "evaluate" / "job.json").read_text())
    assert job["on_base"]["live"]["adapter"] == str(run_folder("north", runs[0].run_id) / "unmerged" / "adapter")
    assert again.metrics.live_loss != pytest.approx(again.metrics.base_loss, rel=0.05)
    now = first | {"north": "systems go"}

    (engine,) = psutil.Process(Releases.load("north").live.pid).children()
    workers = engine.children(recursive=True)
    engine.kill()
    wait_for(lambda: servers.restarts(Releases.load("north").live.server_folder)[0], 60)
    assert {name: ask(name) for name in first} == now
    assert not any(vllm_server.is_alive(worker.pid) for worker in workers)

    kill_everything(home)
    releases_file("south").unlink()
    for name in first:
        monkeypatch.delenv(f"{name.upper()}_KEY")
    started = command("start")
    assert started.returncode == 0, started.stderr
    assert ({name: ask(name) for name in first}, len(engines(home))) == (now, 1)

    with steady_client(url, model="west", key="west-secret") as answers:
        assert command("down", "north", "--yes").returncode == command("down", "south", "--yes").returncode == 0
    assert set(answers) == {"unit go"}
    assert command("down", "west", "--yes").returncode == 0
    assert leftovers(home) == []


@pytest.mark.full
@pytest.mark.downloads
def test_an_adapter_from_elsewhere_is_shipped_unmerged_and_one_that_is_not_applied_is_blocked(
    real_vllm, tmp_path, monkeypatch
):
    base = tiny.teach(tiny.save_model(tmp_path / "untaught", hidden_size=128), tmp_path / "base", "news")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(target_modules=["v_proj"]))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data.fill_(0.01)
    adapted.save_pretrained(tmp_path / "adapter")
    serve = {"backend": "vllm", "adapter": True, "env": CPU_SETTINGS | {"SM_VLLM_MAX_MODEL_LEN": 128}}
    serve["smoke"] = {"cases": [{"prompt": tiny.ROWS[7]["prompt"], "exact": "news"}]}
    path = tmp_path / "tunegate.yaml"
    path.write_text(json.dumps({"name": "bot", "model": "adapter", "serve": serve}))
    assert tiny.run_stages(path).record.endpoint

    monkeypatch.setattr(servers, "address", lambda release: servers.server_url(release))
    assert "smoke.adapter-applied" in tiny.rules(blocked_by(path, "name=other"))
