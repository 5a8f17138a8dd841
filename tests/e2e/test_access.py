"""Every route, with no token, each role, and a token for another site."""

import re

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from probetrack.api.middleware import MAX_BODY_BYTES
from probetrack.store.tokens import create_token, tokens
from tests.support.rooms import ROOM
from tests.support.servers import WAIT_TIMEOUT_S

ROLES = ["viewer", "operator", "admin"]
# The minimum role for each route, independent of the code. Any other route needs an admin.
MINIMUM_ROLES = [
    (r"GET /healthz|(POST|DELETE) /session", None),
    (r"POST /join|\w+ /sources/.*", None),  # Each has a secret of its own.
    (r"GET /sites/{site}/keys|POST /sites/{site}/batches", "sniffer"),
    (r"GET /(metrics|session|sites)", "viewer"),
    (r"GET /sites/{site}(/(status|sniffers|notice|events|calibration|analytics/.*))?", "viewer"),
    (r"GET /sites/{site}/(plan-images?|site-file)", "viewer"),
    (r"\w+ /sites/{site}/headcounts.*", "operator"),
    (r"GET /sites/{site}/(devices.*|positions)", "operator"),
]


def get_minimum_role(method, path):
    route = f"{method} {path.removeprefix('/api/v1')}"
    return next((role for pattern, role in MINIMUM_ROLES if re.fullmatch(pattern, route)), "admin")


def list_routes(server):
    paths = httpx.get(f"{server.url}/openapi.json").json()["paths"]
    operations = [(method.upper(), path) for path, methods in paths.items() for method in methods]
    return sorted(operations, key=lambda route: route == ("DELETE", "/api/v1/sites/{site}"))


@pytest.fixture
def other_site(server, site_id):
    server.add_site(site_id, ROOM)
    server.add_site(f"{site_id}-other", ROOM)
    yield f"{site_id}-other"
    server.api.delete(f"/sites/{site_id}-other")


def test_each_route_allows_only_its_roles(server, site_id, other_site):
    secrets = {role: server.create_token(role, site_id) for role in ROLES}
    secrets |= {
        "anonymous": None,
        "forged": "pt_forged",
        "other_site_admin": server.create_token("admin", other_site),
    }
    with server.backend.database.begin() as connection:
        secrets["sniffer"] = create_token(connection, "s0", "sniffer", site_id)[1]
    failures, tested_routes = [], list_routes(server)
    with httpx.Client(base_url=server.url, timeout=WAIT_TIMEOUT_S) as client:
        for method, path in tested_routes:
            if (minimum_role := get_minimum_role(method, path)) is None:
                continue
            allowed_callers = (
                [minimum_role] if minimum_role not in ROLES else ROLES[ROLES.index(minimum_role) :]
            )
            if "{site}" not in path and "admin" in allowed_callers:
                allowed_callers = [*allowed_callers, "other_site_admin"]
            url = re.sub(r"{\w+}", "0", path.replace("{site}", site_id))
            for caller in sorted(secrets, key=lambda caller: caller == "admin"):
                headers = {"Authorization": f"Bearer {secrets[caller]}"} if secrets[caller] else {}
                status = client.request(method, url, headers=headers).status_code
                if status >= 500 or (status in (401, 403)) == (caller in allowed_callers):
                    failures.append((method, path, caller, status))
    assert len(tested_routes) > 30
    assert failures == []


def test_a_sites_token_sees_nothing_of_another_site(server, site_id, other_site):
    server.create_token("viewer", other_site)
    headers = {"Authorization": f"Bearer {server.create_token('admin', site_id)}"}
    other_site_token = next(
        token for token in server.list_items("/tokens") if token["site"] == other_site
    )

    for path in ("/api/v1/sites", "/api/v1/tokens", "/metrics"):
        body_text = httpx.get(server.url + path, headers=headers).text
        assert site_id in body_text
        assert other_site not in body_text
    all_sites_token = {"name": "wider", "role": "admin"}
    assert server.api.post("/tokens", json=all_sites_token, headers=headers).status_code == 403
    assert (
        server.api.delete(f"/tokens/{other_site_token['id']}", headers=headers).status_code == 404
    )


def test_the_websocket_rejects_unauthorized_tokens_and_closes_on_revocation(
    server, site_id, other_site
):
    with server.backend.database.begin() as connection:
        sniffer_token = create_token(connection, "s0", "sniffer", site_id)[1]
    for token in (" ", "pt_forged", sniffer_token, server.create_token("admin", other_site)):
        with pytest.raises(InvalidStatus, match=r"40[13]"):
            server.open_websocket(site_id, token)

    with server.open_websocket(site_id, server.create_token("operator", site_id)) as socket:
        server.run_command("token", "revoke", server.list_items("/tokens")[-1]["id"])
        with pytest.raises(ConnectionClosed, match="not valid"):
            list(iter(lambda: socket.recv(WAIT_TIMEOUT_S), None))


def test_tokens_are_stored_hashed(server):
    secret = server.run_command("token", "create", "kiosk").stdout.strip()

    with server.backend.database.connect() as connection:
        stored = repr(connection.execute(tokens.select()).all())

    assert "kiosk" in stored
    assert secret[3:] not in stored
    assert (
        server.api.get("/session", headers={"Authorization": f"Bearer {secret}"}).json()["role"]
        == "viewer"
    )


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit_is_rejected(server, chunked):
    body = b" " * (MAX_BODY_BYTES + 1)

    response = server.api.put("/sites/big", content=iter([body]) if chunked else body)

    assert response.status_code == 413


def test_an_unauthenticated_large_body_is_rejected_before_parsing(server):
    malformed_body = b"[" * 2**20
    headers = {"Content-Type": "application/json"}

    response = httpx.put(f"{server.url}/api/v1/sites/big", content=malformed_body, headers=headers)

    assert response.status_code == 401


def test_the_api_docs_load_no_external_resources(server):
    page = httpx.get(f"{server.url}/docs").text
    links = re.findall(r'(?:src|href)="([^"]+)"', page)

    assert len(links) >= 2
    assert all(link.startswith("/") for link in links)
    assert all(httpx.get(server.url + link).status_code == 200 for link in links)
