import http.client
import json
import socket
from urllib.parse import urlsplit

import pytest

from plait.monitor.server import is_our_name
from tests.cli.support import command
from tests.monitor.support import started, write_events


def get(address, path, **headers):
    """With the cookie that the address's token gives."""
    cookie = request(address, f"/?{urlsplit(address).query}")[2]["Set-Cookie"].split(";")[0]
    return request(address, path, Cookie=cookie, **headers)


def request(address, path, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", urlsplit(address).port, timeout=60)
    try:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode(), response.headers
    finally:
        connection.close()


def test_it_is_on_loopback_and_serves_its_page_and_nothing_else(tmp_path):
    run = write_events(tmp_path / "run", {"step": 1, "loss": 0.5})
    secret = write_events(tmp_path / "secret", {"step": 1, "secret": 1})
    (linked := tmp_path / "linked").mkdir()
    (linked / "events.jsonl").symlink_to(secret / "events.jsonl")
    (run / "last.safetensors").write_text("secret")
    with started("monitor", run, linked, "--port", 0, "--allow-host", "box.test") as (_, address):
        assert urlsplit(address).hostname == "127.0.0.1"
        status, _, headers = get(address, "/")
        assert status == 200
        assert "default-src 'none'" in headers["Content-Security-Policy"]
        text = get(address, "/runs.json")[1]
        runs = {own["name"]: own for own in json.loads(text)["runs"]}
        assert runs["linked"]["progress"]["message"] == "events.jsonl: it is a link"
        assert "secret" not in text
        assert json.loads(get(address, "/curves.json?run=run")[1])["scalars"][0][1]["y"] == [0.5]
        for query in (
            "run=../secret",
            f"run={secret}",
            "run=run&split=../secret",
            "run=run&split=test",
        ):
            assert get(address, f"/samples.json?{query}")[1] == "null"
        assert get(address, "/picture?run=run&split=test&sample=0")[0] == 204
        assert get(address, "/picture?run=run&split=test&sample=a.png")[0] == 400
        for path in "/last.safetensors", "/../secret/events.jsonl", "/%2e%2e/secret", "/page.html":
            assert get(address, path)[0] == 404
        assert get(address, "/curves.json?run=run&from=x")[0] == 400
        assert get(address, "/curves.json?run=run&from=nan&to=-1")[0] == 200
        assert get(address, "/runs.json", Host="other.test")[0] == 400
        assert get(address, "/runs.json", Host="192.0.2.1")[0] == 400
        assert get(address, "/runs.json", Host="box.test:80")[0] == 200


@pytest.mark.parametrize(
    ("header", "on_loopback", "elsewhere"),
    [
        ("localhost:8765", True, True),
        ("[::1]:1", True, True),
        ("192.0.2.1:8765", False, True),
        ("localhost.other.test", False, False),
        ("other.test@localhost", False, False),
        ("[", False, False),
        ("", False, False),
    ],
)
def test_host_names(header, on_loopback, elsewhere):
    assert is_our_name(header, ["localhost"], False) == on_loopback
    assert is_our_name(header, ["localhost"], True) == elsewhere


@pytest.mark.parametrize("host", [[], ["--host", "0.0.0.0"]])
def test_it_always_asks_for_a_token(tmp_path, host):
    write_events(tmp_path, {"step": 1, "loss": 0.5})
    with started("monitor", tmp_path, *host, "--port", 0) as (_, address):
        query = urlsplit(address).query
        for path in (
            "/",
            "/runs.json",
            "/app.js",
            "/picture",
            "/?token=",
            "/?token=%ff",
            f"/?{query}x",
        ):
            status, text, _ = request(address, path)
            assert (status, 'name="token"' in text) == (401, True)
        status, _, headers = request(address, f"/?{query}")
        assert (status, "HttpOnly" in headers["Set-Cookie"]) == (303, True)
        cookie = headers["Set-Cookie"].split(";")[0]
        assert request(address, "/runs.json", Cookie=cookie)[0] == 200
        assert request(address, "/runs.json", Cookie=cookie + "x")[0] == 401
        assert request(address, "/runs.json", Cookie=cookie, Host="other.test")[0] == 400


def test_a_missing_folder_and_a_busy_port_are_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        for arguments, message in [
            (("report", tmp_path / "none"), "none: there is no log here"),
            (("monitor", tmp_path, "--port", busy.getsockname()[1]), "cannot listen on 127.0.0.1"),
        ]:
            done = command(*arguments)
            assert (done.returncode, done.stderr.count("\n")) == (1, 1)
            assert message in done.stderr
