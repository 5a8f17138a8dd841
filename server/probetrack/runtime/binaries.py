"""Install Valkey and PostgreSQL from conda-forge on first use."""

import asyncio
import fcntl
import os
import sys
from pathlib import Path

import platformdirs

from probetrack.common.errors import ServiceError

PACKAGES = ("postgresql 18.*", "valkey-server >=8")


def ensure_executable(name: str) -> str:
    """Return the path of the executable `name`, installing the services if they are missing."""
    # Under root the programs run as nobody, who cannot enter root's home.
    is_root = os.geteuid() == 0
    cache_directory = (
        Path("/var/cache/probetrack") if is_root else platformdirs.user_cache_path("probetrack")
    )
    prefix = cache_directory / "services-18"
    if not (prefix / ".complete").exists():
        previous_umask = os.umask(0o022)
        try:
            cache_directory.mkdir(parents=True, exist_ok=True)
            with (cache_directory / "install.lock").open("w") as lock_file:
                fcntl.flock(lock_file, fcntl.LOCK_EX)
                if not (prefix / ".complete").exists():
                    asyncio.run(_install_packages(prefix, cache_directory / "downloads"))
                    (prefix / ".complete").touch()
        finally:
            os.umask(previous_umask)
    return str(prefix / "bin" / name)


async def _install_packages(prefix: Path, download_directory: Path) -> None:
    import rattler

    print("Installing Valkey and PostgreSQL from conda-forge (once, 50 MiB).", file=sys.stderr)
    try:
        records = await rattler.solve(
            ["conda-forge"],
            PACKAGES,
            gateway=rattler.Gateway(
                cache_dir=download_directory, show_progress=sys.stderr.isatty()
            ),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=download_directory, show_progress=True)
    except Exception as error:  # rattler's errors share no base class.
        raise ServiceError(
            f"could not install Valkey and PostgreSQL ({str(error).splitlines()[0]}); to use your"
            " own, set PROBETRACK_DATABASE_URL and PROBETRACK_REDIS_URL"
        ) from None
