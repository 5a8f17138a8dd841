"""`probetrack serve` and `probetrack worker`."""

import signal
import sys
import threading
from functools import partial
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from probetrack.cli.options import DataDir
from probetrack.cli.signals import run_until_interrupted
from probetrack.common.errors import InputError
lazy from probetrack.common.logs import start_logging
lazy from probetrack.config import Environment, Settings, load_environment
lazy from probetrack.network import TlsFiles, is_loopback
lazy from probetrack.runtime.certificate import compute_fingerprint, ensure_certificate
lazy from probetrack.runtime.server import get_admin_token_path, run_server
lazy from probetrack.worker.loop import run_worker

app = typer.Typer()


@app.command("serve")
def start_server(
    host: Annotated[
        str, typer.Option(help="0.0.0.0 opens it to the network, with TLS.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65_535)] = 8000,
    data_dir: DataDir = None,
    worker: Annotated[bool, typer.Option(help="Run a tracker process as well.")] = True,
    tls_cert: Annotated[
        Path | None,
        typer.Option(
            envvar="PROBETRACK_TLS_CERT",
            help="A PEM certificate chain. Default: a generated one, unless --host is loopback.",
        ),
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option(envvar="PROBETRACK_TLS_KEY", help="Its private key.")
    ] = None,
    no_tls: Annotated[
        bool,
        typer.Option(
            "--no-tls", envvar="PROBETRACK_NO_TLS", help="Serve plain HTTP, behind a TLS proxy."
        ),
    ] = False,
    redis_port: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=65_535,
            help="The embedded Valkey's port for sniffers; 0 for none. Default: 6380 once the"
            " server is open to the network.",
        ),
    ] = None,
) -> None:
    """Run the API and a worker, with embedded Valkey and Postgres unless their URLs are set."""
    settings = Settings.from_environment(data_dir)
    environment = load_environment(tls_cert=tls_cert, tls_key=tls_key, no_tls=no_tls)
    tls = _resolve_tls(environment, settings.data_dir, host)
    public_urls: list[str] = []
    # Resolves the lazy imports first, so that our signal handlers replace any that they install.
    server_context = run_server(
        settings,
        host,
        port,
        with_worker=worker,
        tls=tls,
        redis_port=redis_port,
        on_listening=public_urls.append,
    )
    with run_until_interrupted(), server_context as local_server:
        server = local_server._replace(url=public_urls[0])
        lines = [f"probetrack is ready at {server.url}"]
        if tls is not None:
            fingerprint = compute_fingerprint(tls.certificate.read_text())
            lines.append(f"TLS certificate: {tls.certificate}")
            lines.append(f"SHA-256 fingerprint: {fingerprint}")
        elif not is_loopback(host):
            lines.append("TLS is off: tokens and keys are unencrypted unless a proxy adds it.")
        if settings.admin_token is None:
            lines.append(f"The admin token is kept in {get_admin_token_path(settings)}")
            if sys.stdout.isatty():  # A file or a pipe is a log, which must contain no secret.
                lines += [f"Admin token: {server.token}", f"Sign in: {server.sign_in_link}"]
        print("\n".join(lines), flush=True)
        while True:  # polars sets SA_RESTART, which would resume a wait on a lock.
            signal.pause()


def _resolve_tls(environment: Environment, data_dir: Path, host: str) -> TlsFiles | None:
    certificate, key, no_tls = environment.tls_cert, environment.tls_key, environment.no_tls
    if key and not certificate:
        raise InputError("--tls-key needs --tls-cert")
    if certificate and no_tls:
        raise InputError("--no-tls and --tls-cert are mutually exclusive")
    if certificate:
        return TlsFiles(certificate.absolute(), (key or certificate).absolute())
    if no_tls or is_loopback(host):
        return None
    public_url = urlsplit(environment.public_url or "")
    if public_url.scheme == "http":
        raise InputError(
            f"PROBETRACK_PUBLIC_URL starts with http://, but --host {host} uses TLS; change it to"
            " https://, or give --no-tls"
        )
    return ensure_certificate(data_dir, filter(None, [host, public_url.hostname]))


@app.command("worker")
def start_worker(data_dir: DataDir = None) -> None:
    """Run one more tracker process. Workers share the sites among themselves."""
    start_logging()
    stop_event = threading.Event()
    # Resolves the lazy import first, so that our SIGINT handler replaces that of polars.
    run_loop = partial(run_worker, Settings.from_environment(data_dir), stop_event)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        # From a thread: the handler may interrupt this one while it holds the event's lock.
        signal.signal(signal_number, lambda *_: threading.Thread(target=stop_event.set).start())
    run_loop()
