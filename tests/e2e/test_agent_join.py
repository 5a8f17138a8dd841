"""Joining a site over TLS, and the scope and revocation of a sniffer's credentials."""

import json
import shlex
import subprocess
import time

import pytest
import redis

from probetrack.network import TlsFiles
from probetrack.runtime.binaries import ensure_executable
from probetrack.site.plan import Sniffer
from probetrack.store.sites import load_site
from probetrack.store.sniffers import join_tokens
from probetrack.stream.logins import sync_logins
from probetrack_sniffer.protocol.batch import Batch, format_stream_key, join_batches, pack_batch
from probetrack_sniffer.protocol.pseudonyms import Pseudonymizer
from tests.support.agent_processes import (
    TzspAgentProcess,
    find_free_port,
    join_site,
    read_latest_status,
    read_stream_readings,
    run_sniffer_command,
)
from tests.support.frame_builders import find_leaks, make_address
from tests.support.rooms import ROOM
from tests.support.servers import run_probetrack, start_server, wait_until

HEARTBEAT = pack_batch(Batch(1, 1, 5.0, b"", {}))


def make_certificate(directory):
    tls = TlsFiles(directory / "cert.pem", directory / "key.pem")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=some.example"
    files = ["-out", tls.certificate, "-keyout", tls.key]
    subprocess.run(
        [ensure_executable("openssl"), *request.split(), *files], check=True, capture_output=True
    )
    return tls


@pytest.fixture(scope="module")
def tls_server(tmp_path_factory):
    """A server with TLS and a Valkey port, and no worker, so that the streams keep everything."""
    directory = tmp_path_factory.mktemp("secure")
    tls, port = make_certificate(directory), find_free_port()
    with start_server(directory, with_worker=False, redis_port=port, tls=tls) as server:
        server.redis_port = port
        yield server


def redeem_token(server, site_id, name):
    token = server.api.post(f"/sites/{site_id}/sniffers/{name}/join-token").json()["token"]
    return server.api.post("/join", headers=make_bearer_headers(token)).raise_for_status().json()


def make_bearer_headers(token):
    return {"Authorization": f"Bearer {token}"}


def connect_redis_as(server, credentials):
    return redis.Redis.from_url(
        f"rediss://127.0.0.1:{server.redis_port}?ssl_cert_reqs=none&ssl_check_hostname=false",
        username=credentials.get("redis_user"),
        password=credentials.get("redis_password"),
    )


@pytest.mark.parametrize("transport", ["redis", "api"])
def test_the_join_command_works_over_tls_and_readings_arrive_hashed(
    tls_server, site_id, tmp_path, transport
):
    tls_server.add_site(site_id, ROOM)
    join_response = join_site(tls_server.api, site_id, "s0", tmp_path)
    stream, client = format_stream_key(site_id, "s0"), tls_server.backend.redis
    assert join_response["command"].startswith("sudo probetrack-sniffer join https://127.0.0.1:")
    assert (tmp_path / "credentials.json").stat().st_mode & 0o077 == 0

    with TzspAgentProcess(tmp_path, *["--api-only"] * (transport == "api")) as agent:
        send_time = agent.wait_until_ready().send_probe(make_address(1), -61)
        wait_until(
            lambda: len(read_stream_readings(client, stream)) and read_latest_status(client, stream)
        )

    [reading] = read_stream_readings(client, stream)
    current_key = json.loads((tmp_path / "keys.json").read_text())["keys"][0]
    assert reading["device"] == Pseudonymizer(bytes.fromhex(current_key["key"])).hash_address(
        make_address(1)
    )
    assert (reading["rssi"], reading["frequency"]) == (-61, 2412)
    assert reading["time"] == pytest.approx(send_time, abs=1)
    assert read_latest_status(client, stream)["link"] == transport
    second_join = run_sniffer_command(
        *shlex.split(join_response["command"])[2:], "--state-dir", tmp_path, check=False
    )
    assert "wrong, used or expired" in second_join.stderr


def test_a_certificate_that_does_not_match_the_token_is_rejected(tls_server, site_id, tmp_path):
    tls_server.add_site(site_id, ROOM)
    join_response = tls_server.api.post(f"/sites/{site_id}/sniffers/s0/join-token").json()
    *_, url, token = join_response["command"].split()
    secret = token.partition(".")[0]

    for invalid_token, message in (
        (secret, "not trusted"),
        (f"{secret}.{'0' * 32}", "not the one"),
    ):
        assert (
            message
            in run_sniffer_command(
                "join", url, invalid_token, "--state-dir", tmp_path, check=False
            ).stderr
        )

    run_sniffer_command(
        "join", url, token, "--state-dir", tmp_path
    )  # Neither attempt disclosed the token.


def test_a_join_token_expires(tls_server, site_id):
    tls_server.add_site(site_id, ROOM)
    token = tls_server.api.post(f"/sites/{site_id}/sniffers/s0/join-token").json()["token"]
    with tls_server.backend.database.begin() as connection:
        connection.execute(join_tokens.update().values(expires=time.time() - 1))

    assert tls_server.api.post("/join", headers=make_bearer_headers(token)).status_code == 401
    assert tls_server.api.post(f"/sites/{site_id}/sniffers/nobody/join-token").status_code == 404


@pytest.mark.parametrize(("name", "other_name"), [("s*", "s1"), ("a b/é", "a-b/é"), ("[ab]", "a")])
def test_a_sniffer_can_write_its_own_stream_and_nothing_else(tls_server, site_id, name, other_name):
    tls_server.add_site(site_id, ROOM.model_copy(update={"sniffers": [Sniffer(id=name)]}))
    credentials = redeem_token(tls_server, site_id, name)
    client, own_stream = connect_redis_as(tls_server, credentials), format_stream_key(site_id, name)

    client.xadd(own_stream, {"batch": HEARTBEAT})

    for command in (
        ["XADD", format_stream_key(site_id, other_name), "*", "a", "b"],
        ["XRANGE", own_stream, "-", "+"],
        ["DEL", own_stream],
        ["KEYS", "*"],
        ["PUBLISH", "a", "b"],
    ):
        with pytest.raises(redis.exceptions.NoPermissionError):
            client.execute_command(*command)
    tls_server.add_site(f"{site_id}-2", ROOM)
    for path in (f"{site_id}/sniffers", f"{site_id}/devices", site_id, f"{site_id}-2/keys"):
        assert (
            tls_server.api.get(
                f"/sites/{path}", headers=make_bearer_headers(credentials["token"])
            ).status_code
            == 403
        )
    assert tls_server.api.get(f"/sites/{site_id}/keys").status_code == 403


def test_valkey_has_no_port_without_a_password_or_tls(tls_server, server):
    with pytest.raises(redis.AuthenticationError):
        connect_redis_as(tls_server, {}).ping()
    assert tls_server.backend.redis.config_get("port") == {"port": "0"}
    assert server.backend.redis.config_get("port", "tls-port") == {"port": "0", "tls-port": "0"}


@pytest.mark.parametrize("action", ["revoked", "replaced", "site deleted"])
def test_old_credentials_stop_working_at_once(tls_server, site_id, action):
    tls_server.add_site(site_id, ROOM)
    old_credentials, other_credentials = (
        redeem_token(tls_server, site_id, "s0"),
        redeem_token(tls_server, site_id, "s1"),
    )
    client, keys_path = connect_redis_as(tls_server, old_credentials), f"/sites/{site_id}/keys"
    client.ping()
    old_keys = tls_server.api.get(
        keys_path, headers=make_bearer_headers(old_credentials["token"])
    ).json()["keys"]

    if action == "revoked":
        tls_server.run_command("sniffer", "revoke", "s0", "--site", site_id)
    elif action == "replaced":
        connect_redis_as(tls_server, redeem_token(tls_server, site_id, "s0")).ping()
    else:
        tls_server.api.delete(f"/sites/{site_id}")

    assert (
        tls_server.api.get(
            keys_path, headers=make_bearer_headers(old_credentials["token"])
        ).status_code
        == 401
    )
    with pytest.raises(redis.ConnectionError):
        client.ping()
    if action != "site deleted":
        new_keys = tls_server.api.get(
            keys_path, headers=make_bearer_headers(other_credentials["token"])
        ).json()["keys"]
        assert new_keys[0] == old_keys[0]
        assert new_keys[-1]["key"] != old_keys[-1]["key"]


def test_a_revoked_agent_deletes_its_keys(tls_server, site_id, tmp_path):
    tls_server.add_site(site_id, ROOM)
    join_site(tls_server.api, site_id, "s0", tmp_path)
    with TzspAgentProcess(tmp_path) as agent:
        agent.wait_until_ready()
        tls_server.api.delete(f"/sites/{site_id}/sniffers/s0/credentials")
        agent.wait_for_log("revoked or replaced")

    assert json.loads((tmp_path / "keys.json").read_text()) == {}


def test_a_sniffer_deleted_from_the_plan_leaves_nothing_to_inherit(tls_server, site_id):
    tls_server.add_site(site_id, ROOM)
    deleted, kept = redeem_token(tls_server, site_id, "s0"), redeem_token(tls_server, site_id, "s2")
    unused = tls_server.api.post(f"/sites/{site_id}/sniffers/s1/join-token").json()["token"]
    path = f"/sites/{site_id}/keys"
    old_keys = tls_server.api.get(path, headers=make_bearer_headers(deleted["token"])).json()[
        "keys"
    ]

    tls_server.add_site(site_id, ROOM.model_copy(update={"sniffers": ROOM.sniffers[2:]}))
    tls_server.add_site(site_id, ROOM)

    assert (
        tls_server.api.get(path, headers=make_bearer_headers(deleted["token"])).status_code == 401
    )
    assert tls_server.api.post("/join", headers=make_bearer_headers(unused)).status_code == 401
    with pytest.raises(redis.AuthenticationError):
        connect_redis_as(tls_server, deleted).ping()
    assert connect_redis_as(tls_server, kept).ping()
    assert [
        s["id"] for s in tls_server.list_items(f"/sites/{site_id}/sniffers") if s["joined"]
    ] == ["s2"]
    new_keys = tls_server.api.get(path, headers=make_bearer_headers(kept["token"])).json()["keys"]
    assert new_keys[-1]["key"] != old_keys[-1]["key"]


def test_deleted_redis_users_are_recreated(tls_server, site_id):
    tls_server.add_site(site_id, ROOM)
    credentials = redeem_token(tls_server, site_id, "s0")
    keys_request = {
        "url": f"/sites/{site_id}/keys",
        "headers": make_bearer_headers(credentials["token"]),
    }
    tls_server.backend.redis.acl_deluser(credentials["redis_user"])
    assert tls_server.api.get(**keys_request).json()["redis"] is None

    with tls_server.backend.database.connect() as connection:
        sync_logins(tls_server.backend, load_site(connection, site_id))

    assert connect_redis_as(tls_server, credentials).ping()
    assert tls_server.api.get(**keys_request).json()["redis"]["port"] == tls_server.redis_port


def test_enrolled_devices_reach_a_sniffer_only_as_pseudonyms(tls_server, site_id):
    tls_server.add_site(site_id, ROOM)
    tls_server.api.post(
        f"/sites/{site_id}/enrolled", json={"address": make_address(7).hex(), "name": "a"}
    )
    token = redeem_token(tls_server, site_id, "s0")["token"]

    response = tls_server.api.get(f"/sites/{site_id}/keys", headers=make_bearer_headers(token))

    assert not find_leaks(response.content, [make_address(7)])
    for day in response.json()["keys"]:
        pseudonym = Pseudonymizer(bytes.fromhex(day["key"])).hash_address(make_address(7))
        assert day["enrolled"] == [f"{pseudonym % 2**64:016x}"]


@pytest.mark.parametrize(
    "body",
    [b"\x01", join_batches([HEARTBEAT, HEARTBEAT[:-1]]), join_batches([HEARTBEAT] * 1_001)],
    ids=["invalid", "truncated", "too many"],
)
def test_an_invalid_upload_stores_no_batch(tls_server, site_id, body):
    tls_server.add_site(site_id, ROOM)
    headers = make_bearer_headers(redeem_token(tls_server, site_id, "s0")["token"])

    response = tls_server.api.post(f"/sites/{site_id}/batches", content=body, headers=headers)

    assert response.status_code == 422
    assert not tls_server.backend.redis.exists(format_stream_key(site_id, "s0"))


def test_serve_rejects_a_key_that_does_not_match_the_certificate(tmp_path):
    (tmp_path / "b").mkdir()
    first, second = make_certificate(tmp_path), make_certificate(tmp_path / "b")
    options = ["--tls-cert", first.certificate, "--tls-key", second.key, "--data-dir", tmp_path]

    result = run_probetrack("serve", "--port", 0, *options, check=False)

    assert "not a PEM certificate and its own key" in result.stderr
