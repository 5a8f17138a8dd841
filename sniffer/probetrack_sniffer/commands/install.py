"""`probetrack-sniffer install`."""

import re
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

from probetrack_sniffer.capture import adapters, interfaces
from probetrack_sniffer.errors import SnifferError
from probetrack_sniffer.state import SYSTEM_STATE_DIRECTORY

SERVICE_NAME = "probetrack-sniffer.service"
UNIT_FILE = Path("/etc/systemd/system", SERVICE_NAME)
_UNIT_TEMPLATE = Path(__file__).parents[1] / "deploy" / SERVICE_NAME
_OPENWRT_SCRIPT = Path("/etc/init.d/probetrack-sniffer")


def main(arguments: Namespace) -> None:
    """Install a service that runs `run` with this command's options."""
    options = [
        argument for argument in sys.argv[sys.argv.index("install") + 1 :] if argument != "--print"
    ]
    command = [sys.executable, "-P", "-m", "probetrack_sniffer", "run", *options]
    exec_start = f"ExecStart={' '.join(map(_quote_argument, command))}"
    unit_text = re.sub(r"(?m)^ExecStart=.*", lambda _: exec_start, _UNIT_TEMPLATE.read_text())
    if arguments.print:
        print(unit_text, end="")
        return
    for path in (Path(sys.executable).resolve(), Path(sys.executable), _UNIT_TEMPLATE):
        if path.parts[1] in ("home", "root", "tmp"):
            raise SnifferError(
                f"the service's account cannot read {path}; install the agent under /opt"
            )
    if not Path("/run/systemd/system").is_dir():
        raise SnifferError("this machine does not run systemd; --print shows the service file")
    if not arguments.tzsp:
        select_adapters([name for name, _ in arguments.interface or []], SYSTEM_STATE_DIRECTORY)
    UNIT_FILE.write_text(unit_text)
    for systemctl_arguments in (
        ["daemon-reload"],
        ["enable", SERVICE_NAME],
        ["restart", SERVICE_NAME],
    ):
        _run_command("systemctl", *systemctl_arguments)
    print(f"Installed {UNIT_FILE}. It runs from now on, or as soon as this sniffer has joined.")


def select_adapters(requested_names: list[str], state_directory: Path) -> None:
    """Select and save the adapters at install time, while the uplink is connected.

    At boot, an uplink that has not connected yet is indistinguishable from a spare adapter.
    """
    default_name = None
    try:
        for name in requested_names:
            interfaces.require_monitor_capable(name)
        if not requested_names:
            default_name = adapters.find_radio()
    except interfaces.UnusableInterfaceError:
        raise
    except SnifferError as error:
        print(f"The service will wait for an adapter: {error}.")
    adapters.save_adapters(requested_names, state_directory)
    if default_name:
        adapters.save_default_adapter(default_name, state_directory)
        print(f"Selected the adapter that is now {default_name}.")


def restart_service(state_directory: Path) -> bool:
    """Restart the installed service that uses `state_directory`. Return False if there is none."""
    if state_directory == SYSTEM_STATE_DIRECTORY and UNIT_FILE.exists():
        _run_command("systemctl", "restart", SERVICE_NAME)
    elif _OPENWRT_SCRIPT.exists():
        _run_command(str(_OPENWRT_SCRIPT), "restart")
    else:
        return False
    return True


def _run_command(*command: str) -> None:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SnifferError(f"`{' '.join(command)}` failed: {' '.join(result.stderr.split())}")


def _quote_argument(argument: str) -> str:
    """Quote `argument` so that a systemd command line passes it literally."""
    if re.fullmatch(r"[\w/.,:=@-]+", argument):
        return argument
    for character, escaped in (
        ("\\", r"\\"),
        ('"', r"\""),
        ("\n", r"\n"),
        ("%", "%%"),
        ("$", "$$"),
    ):
        argument = argument.replace(character, escaped)
    return f'"{argument}"'
