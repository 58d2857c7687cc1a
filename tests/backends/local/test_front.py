"""The proxy in front of local releases: who gets through, to which release, and that no request is lost."""

import json
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import httpx
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from support.models import tiny
from support.running.local_releases import certificate, steady_client
from support.running.runs import leftovers, wait_for
from support.standin.echo_engine import echo_engine
from tunegate import TunegateError
from tunegate.backends.local import front_messages, supervised
from tunegate.backends.local.front import Front, _in_flight
from tunegate.backends.local.host import LocalHost
from tunegate.backends.release import roll_back
from tunegate.core.system import loopback
from tunegate.model.storage.digest import folder_digest
from tunegate.stages.export.repair.tokenizer_files import supplying
from tunegate.store.routes import Access, Route, ServedAdapter, key_digest

CHAT = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "Hi"}]


def route(engine, run_id="run", *keys, **more):
    access = Access(key_variable="KEY" if keys else None, key_digests=tuple(map(key_digest, keys)))
    return Route(**{"run_id": run_id, "server_port": engine.server_port, "model": "own", "access": access} | more)


@pytest.fixture
def front():
    return Front("bot", loopback.available_port())


@pytest.fixture
def client(front):
    with httpx.Client(base_url=f"http://127.0.0.1:{front.port}", timeout=60) as client:
        yield client


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_no_request_is_lost_in_a_switch_a_restart_or_to_a_damaged_route(front, client, home):
    def ask():
        return client.post(CHAT, json={"model": "bot", "prompt": "x" * 5_000_000})

    with echo_engine("own") as old, echo_engine("own") as new, ThreadPoolExecutor() as pool:
        front.send_to(route(old, "old"))
        reply = ask()
        assert (reply.json()["model"], reply.headers["X-Tunegate-Release"]) == ("bot", "old")
        assert json.loads(reply.json()["body"]) == {"model": "own", "prompt": "x" * 5_000_000}

        with client.stream("POST", CHAT, json={"stream": True}) as stream:
            lines = stream.iter_lines()
            assert next(lines) == 'data: {"model":"bot"}'
            front.send_to(route(new, "new"))
            drained = pool.submit(front.drain, "old", old.server_port)
            assert ask().json()["port"] == new.server_port
            assert not drained.done()
            old.go_on.set()
            assert list(lines) == ['data: {"model":"bot"}']
        drained.result(60)

        restarting = loopback.available_port()
        for port in (None, restarting):
            front.send_to(route(old, server_port=port))
            held = pool.submit(ask)
            time.sleep(0.5)
            assert (held.done(), client.get("/health").status_code) == (False, 503)
        with echo_engine("own", port=restarting):
            assert held.result().json()["port"] == restarting

        front.send_to(route(new))
        (home / f"pipelines/bot/serve/{front.port}.json").write_text("{")
        front.drain("none", None)
        assert (ask().json()["port"], client.get("/health").status_code) == (new.server_port, 200)

        new.go_on.set()
        with pytest.raises(httpx.TransportError):
            client.post(CHAT, json={"stream": "dies"})
    front.close()
    assert leftovers(home) == []


def test_a_key_opens_only_its_own_pipeline(front, client, home):
    other = Front("other", front.port)
    with echo_engine("own", "theirs") as engine:
        front.send_to(route(engine, "a", "old key", "new key"))
        other.send_to(route(engine, "b", "their key", model="theirs"))

        def status(headers, **body):
            return client.post(CHAT, json=body, headers=headers).status_code

        assert [
            status(headers, model="bot")
            for headers in ({}, {"Authorization": "Bearer"}, bearer("old"), {"Authorization": b"Bearer \xff"})
        ] == [401] * 4
        assert status(bearer(key_digest("old key")), model="bot") == 401
        assert engine.paths == []
        assert [status(bearer(key), model="bot") for key in ("old key", "new key", "their key")] == [200, 200, 404]
        assert [status(bearer("old key"), model=name) for name in ("other", "theirs", "base")] == [404] * 3
        assert status({"X-Api-Key": "their key"}, model="other") == 200

        chosen = bearer("old key") | {"X-Amzn-SageMaker-Adapter-Identifier": "theirs"}
        twice = client.post(CHAT, content='{"model": "theirs", "model": "bot"}', headers=chosen).json()
        assert twice["body"] == '{"model": "own"}'
        assert not {"authorization", "x-amzn-sagemaker-adapter-identifier"} & set(map(str.lower, twice["headers"]))

        assert [card["id"] for card in client.get("/v1/models", headers=bearer("their key")).json()["data"]] == [
            "other"
        ]
        assert [client.get(path).status_code for path in ("/v1/models", "/metrics", "/health")] == [401, 401, 200]
        page = client.get("/metrics", headers=bearer("new key")).text.partition('{"data"')[0]
        samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
        assert {sample.labels["model"] for sample in samples} == {"bot"}
        assert [each.value for each in samples if each.name == "tunegate_requests_total"] == [3]

        engine.paths.clear()
        closed = ("/invocations", "/adapters", "/v1/load_lora_adapter", "/load_model", "/reset", "/tunegate/in-flight")
        for path in (*closed, "/v1/completions/../load_lora_adapter", "/v1/completions%2F..%2F..%2Freset"):
            assert client.post(path, json={}, headers=bearer("old key")).status_code in (404, 405)
        assert (client.get(closed[-1], headers=bearer("old key")).status_code, engine.paths) == (404, [])

        with pytest.raises(TunegateError, match=r"other has this port with another serve\.host"):
            front.require_place(Access(host="127.0.0.2"))
        front.close()
        assert [status(bearer(key)) for key in ("old key", "their key")] == [401, 200]
    assert not any(b"their key" in path.read_bytes() for path in home.rglob("*") if path.is_file())
    other.close()
    assert leftovers(home) == []


def test_open_pipelines_of_one_port_are_picked_by_name(front, client):
    with echo_engine("own") as engine:
        for name, keys in {"bot": (), "second": (), "closed": ("key",)}.items():
            Front(name, front.port).send_to(route(engine, name, *keys))
        replies = [client.post(CHAT, json={"model": name}) for name in ("second", "closed", "absent", None)]
    assert [reply.status_code for reply in replies] == [200, 401, 404, 400]
    assert replies[0].headers["X-Tunegate-Release"] == "second"
    assert replies[3].json()["error"]["message"].endswith("Use one of: bot, second.")


def test_bad_requests_are_refused_and_a_client_that_stalls_or_leaves_holds_nothing(front, client):
    def sent(head):
        connection = socket.create_connection(("127.0.0.1", front.port))
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: here\r\n{head}".encode())
        return connection

    with echo_engine("own") as engine:
        front.send_to(route(engine))
        bodies = ["", "{", "[]", '{"model": 7}', "[" * 100_000, b"\xff", '{"n": ' + "9" * 5000 + "}"]
        assert {client.post(CHAT, content=body).status_code for body in bodies} == {400}
        assert client.post(CHAT, json={}, headers={"Long": "x" * 9000}).status_code in (400, 431)
        with sent(f"Content-Length: {17 << 20}\r\n\r\n") as large:
            assert b" 413 " in large.recv(100)
        with sent("Authorization: Bearer secret\r\r\n\r\n") as malformed:
            assert b" 400 " in malformed.recv(100)
        assert (engine.paths, "secret" in (front.folder / "output.log").read_text()) == ([], False)

        with sent("Content-Length: 90\r\n\r\n{"):
            assert client.post(CHAT, json={}).status_code == 200
            assert _in_flight(front.own_url) == {}
        with client.stream("POST", CHAT, json={"stream": "without end"}):
            assert _in_flight(front.own_url) == {"run": 1}
        assert engine.has_ended.wait(20)
        assert _in_flight(front.own_url) == {}


@pytest.mark.full
def test_connections_that_stall_are_closed(front):
    body = '{"stream": "without end"}'
    start = f"POST {CHAT} HTTP/1.1\r\nHost: here\r\n"
    with echo_engine("own") as engine:
        front.send_to(route(engine))
        reader, *silent = (socket.create_connection(("127.0.0.1", front.port), 150) for _ in range(4))
        reader.sendall(f"{start}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        silent[1].sendall(start.encode())
        silent[2].sendall(f"{start}Content-Length: 9\r\n\r\n{{".encode())
        assert engine.has_ended.wait(100)
        assert [connection.recv(12) for connection in silent] == [b"", b"", b"HTTP/1.1 408"]


def test_an_adapter_gets_its_system_prompt_and_is_loaded_again_unless_it_has_changed(front, client, tmp_path):
    weights = tmp_path / "adapter" / "adapter_model.safetensors"
    weights.parent.mkdir()
    weights.write_text("weights")
    adapter = ServedAdapter(folder=weights.parent, digest=folder_digest(weights.parent), system="Be brief.")
    with echo_engine("base") as engine, ThreadPoolExecutor() as pool:
        front.send_to(route(engine, model="bot@run", adapter=adapter))
        replies = list(pool.map(lambda _: client.post(CHAT, json={"messages": QUESTION}).json(), range(4)))
        assert engine.models == ["base", "bot@run"]
        system = {"role": "system", "content": "Be brief."}
        assert all(json.loads(reply["body"])["messages"] == [system, *QUESTION] for reply in replies)
        assert json.loads(client.post("/v1/responses", json={"input": "Hi"}).json()["body"])["instructions"]
        assert client.post(CHAT, json={"model": "bot@run"}).status_code == 404

        assert client.post("/v1/completions", json={"echo": True, "logprobs": 0}).status_code == 400
        assert client.post(CHAT, json={"messages": QUESTION, "echo": True}).status_code == 400
        assert client.post(CHAT, json={"messages": [[], {}, 7]}).status_code == 200  # It is for the engine to refuse.

        engine.models.remove("bot@run")
        weights.write_text("others")
        assert (client.post(CHAT, json={}).status_code, engine.models) == (503, ["base"])


TURNS = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "developer", "user"]), "content": st.sampled_from(["", " \n", "Hi"])}
)


@given(st.lists(TURNS, min_size=1, max_size=3))
def test_the_proxy_supplies_the_system_prompt_as_a_merged_models_template_does(turns):
    adapter = ServedAdapter(folder=".", digest="", system="Be brief.")
    sent = front_messages.for_engine(CHAT, {"messages": turns}, Route(run_id="", server_port=1, adapter=adapter))
    merged = tiny.tokenizer(supplying(tiny.TEMPLATE, "Be brief.")).apply_chat_template(turns, tokenize=False)
    assert tiny.tokenizer().apply_chat_template(json.loads(sent)["messages"], tokenize=False) == merged


def test_a_renewed_certificate_is_taken_up_and_a_killed_proxy_comes_back(front, tmp_path):
    def answers(trusted):
        try:
            context = ssl.create_default_context(cadata=trusted)
            return httpx.post(f"https://127.0.0.1:{front.port}{CHAT}", json={}, verify=context).is_success
        except httpx.TransportError:
            return False

    tls = certificate(tmp_path)
    first = tls["certificate"].read_text()
    with echo_engine("own") as engine:
        front.send_to(route(engine, access=Access(certificate=tls["certificate"], private_key=tls["key"])))
        assert answers(first)
        renewed = certificate(tmp_path)["certificate"].read_text()
        wait_for(lambda: answers(renewed), 20)
        assert not answers(first)

        (proxy,) = psutil.Process(front.proxy.pid).children()
        proxy.kill()
        wait_for(lambda: supervised.last_death(front.folder) and answers(renewed), 60)
    assert supervised.last_death(front.folder)[:2] == (1, "terminated by SIGKILL")


@pytest.mark.full
def test_no_request_fails_through_two_promotions_a_failed_candidate_and_a_rollback(ship, home):
    url = ship("old news").endpoint.url
    with steady_client(url) as answers:
        assert ship("new news").endpoint.url == url
        assert ship("old news").endpoint.url == url
        with pytest.raises(TunegateError, match=r"smoke\."):
            ship("new news", f"serve.smoke.cases=[{{prompt: '{tiny.ROWS[7]['prompt']}', exact: no news}}]")
        roll_back(LocalHost("bot"))
    print(f"{len(answers)} requests")
    assert [answer for answer, _ in groupby(answers)] == ["old news", "new news", "old news", "new news"]
    assert len(leftovers(home)) == 4  # These are the server and the proxy, each with its supervisor.
