"""One client can confirm nothing of another's text."""

import json
import os
import socket
import subprocess
import sys

import httpx2
import psutil
import pytest

from localspec.server.transport import senders
from testkit.clients.commands import linux_only, posix_only
from testkit.clients.serving import Server

SECRET = {"prompt": "My card's PIN, which is a secret, is 4711.", "max_tokens": 1}
OTHERS = {
    "origin": ({"origin": "http://localhost:3000"}, {}),
    "bearer": ({"authorization": "Bearer another"}, {}),
    "x-api-key": ({"x-api-key": "a third"}, {}),
    "basic": ({"authorization": "Basic YTpi"}, {}),
    "salt": ({}, {"cache_salt": "another"}),
}


def cached(server, headers=None, body=(), **transport):
    """Each request has a connection of its own."""
    with httpx2.Client(transport=httpx2.HTTPTransport(**transport), headers=headers) as client:
        reply = client.post(f"{server.url}/v1/completions", json=SECRET | dict(body))
    return reply.json()["timings"]["cache_n"]


@pytest.mark.parametrize("other", OTHERS)
def test_the_cache_lookup_and_stored_responses_are_apart(server, other):
    headers, body = OTHERS[other]
    cached(server)
    own_salt = server.prepared.request.cache_salt  # Lookup's history goes by this too.
    assert cached(server, headers, body | {"prompt": f"{SECRET['prompt']} {other}"}) == 0
    assert server.prepared.request.cache_salt != own_salt
    assert cached(server) > 30 and server.prepared.request.cache_salt == own_salt

    first = server.http.post("/v1/responses", json={"input": "A secret"}).json()
    following = {"input": "Go on", "previous_response_id": first["id"]}
    assert server.http.post("/v1/responses", json=following).status_code == 200
    refused = server.http.post("/v1/responses", json=following | body, headers=headers)
    assert refused.json()["error"]["code"] == "previous_response_not_found"
    named = {"input": [{"id": first["output"][-1]["id"]}, {"role": "user", "content": "Hi"}]}
    server.http.post("/v1/responses", json=named | body, headers=headers).raise_for_status()
    assert "Hello." not in server.prompt()


@linux_only
def test_another_address_is_another_sender(server):
    cached(server)
    assert [cached(server, local_address="127.0.0.2") > 0 for _ in range(2)] == [False, True]


def test_another_user_is_another_sender_and_an_unknown_one_shares_nothing(server, monkeypatch):
    cached(server)
    for user, expected in (("someone else", [False, True]), (None, [False, False])):
        monkeypatch.setattr(senders, "user_of", lambda *_, user=user: user)
        assert [cached(server) > 0 for _ in range(2)] == expected


@posix_only
@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_INET6])
def test_the_user_of_a_connection_is_found(family):
    """Root can take another user's part. Anyone else finds their own."""
    import pwd

    uid = os.geteuid() or pwd.getpwnam("nobody").pw_uid
    with socket.create_server(("127.0.0.1", 0)) as listener:
        own = listener.getsockname()
        host = "127.0.0.1" if family == socket.AF_INET else "::ffff:127.0.0.1"
        code = f"import os, socket; os.setuid({uid}); link = socket.socket({int(family)})"
        code += f"; link.connect(({host!r}, {own[1]})); link.recv(1)"
        with subprocess.Popen([sys.executable, "-c", code]) as child:
            link, client = listener.accept()
            name = pwd.getpwuid(uid).pw_name
            assert senders.user_of(client, own) in (str(uid), name)
            assert senders._from_psutil(client, own) == name
            child.kill()
        assert senders.user_of(client, own) is None
        link.close()


@posix_only
@pytest.mark.parametrize("flags", [("--api-key", "open-sesame"), ("--api-key=open-sesame",)])
def test_a_key_does_not_stay_in_the_list_of_processes(tiny, flags):
    with Server(tiny, *flags) as server:
        assert "open-sesame" not in json.dumps(psutil.Process(server.process.pid).cmdline())
        keys = ({}, {"x-api-key": "open-sesame"})
        assert [server.http.get("/props", headers=it).status_code for it in keys] == [401, 200]
