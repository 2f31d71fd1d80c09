"""What a container, Kubernetes and a balancer need of the proxy."""

import asyncio
from contextlib import ExitStack

import httpx
import pytest

from benchmarks.replicas import behind_nginx
from earlyfill import Settings
from tests.support.application import Application, asking, in_front_of_a_service
from tests.support.programs import find_program
from tests.support.servers import ask


@pytest.mark.parametrize("is_writable", [False, True])
async def test_the_default_store_is_opened_only_for_our_own_chat(
    monkeypatch, tmp_path, is_writable
):
    monkeypatch.delenv("EARLYFILL_STORE")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path if is_writable else "/dev/null"))
    async with in_front_of_a_service(store=None, model="small") as app:
        assert (await app.complete(asking("Why?"))).is_success
        assert (await app.http.get("/healthz")).is_success
        assert not [*tmp_path.iterdir()]
        if is_writable:
            async with app.server.connect() as chat:
                await ask(chat, "Why?")
            assert (tmp_path / "earlyfill" / "conversations.db").exists()


async def test_a_probe_may_use_the_pods_address():
    async with in_front_of_a_service(allow_host=["chat.example"]) as app:
        statuses = [
            (await app.http.get(path, headers={"host": host})).status_code
            for host in ("10.1.2.3:8000", "[fd00::1]:8000", "other.example")
            for path in ("/healthz", "/metrics", "/v1/models")
        ]
    assert statuses == [200, 200, 403] * 2 + [403] * 3


def test_a_service_link_of_kubernetes_is_not_taken_for_the_port(monkeypatch):
    monkeypatch.setenv("EARLYFILL_PORT", "tcp://10.96.0.7:80")
    assert (Settings().port, Settings(port=9).port) == (8000, 9)


async def test_nginx_keeps_each_users_hints_and_completions_on_one_replica():
    find_program("nginx")
    history = ["x" * 100_000, 'He said "user": "someone".']
    async with in_front_of_a_service() as one, in_front_of_a_service(one.service) as two:
        with ExitStack() as stack:
            nginx = behind_nginx([one.server.http, two.server.http])
            base = await asyncio.to_thread(stack.enter_context, nginx)
            async with httpx.AsyncClient(base_url=base, trust_env=False) as http:
                both = Application(one.server, http)
                for user in (None, *(f"user {n}" for n in range(20))):
                    await both.hint(body := asking(*history, f"Why, {user}?", user=user))
                    await one.drafted(f"Why, {user}?")
                    assert (await both.complete(body)).headers["x-earlyfill"] == "draft"
    assert all(each.metric("completions_total", outcome="draft") for each in (one, two))
    assert len(one.drafts()) == 21
