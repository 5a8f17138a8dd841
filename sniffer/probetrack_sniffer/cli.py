"""The `probetrack-sniffer` command."""

import logging
import os
import sys
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from importlib import import_module
from ipaddress import IPv4Address
from pathlib import Path

from probetrack_sniffer import __version__
from probetrack_sniffer.capture.channels import get_frequency_mhz
from probetrack_sniffer.capture.tzsp import DEFAULT_PORT
from probetrack_sniffer.errors import SnifferError
from probetrack_sniffer.state import get_default_state_directory

# Imported on demand, so that a command does not load the dependencies of the others.
COMMAND_MODULES = {
    "join": "probetrack_sniffer.commands.join",
    "run": "probetrack_sniffer.commands.run",
    "install": "probetrack_sniffer.commands.install",
    "doctor": "probetrack_sniffer.commands.doctor",
    "read": "probetrack_sniffer.commands.read",
}


def main() -> None:
    arguments = _build_parser().parse_args()
    logging.basicConfig(level=logging.WARNING, format="probetrack-sniffer: %(message)s")
    logging.getLogger("probetrack_sniffer").setLevel(logging.INFO)
    try:
        import_module(COMMAND_MODULES[arguments.command]).main(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # As with `| head`. Redirect stdout, or the flush at exit fails again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        sys.exit(130)
    except SnifferError as error:
        sys.exit(f"probetrack-sniffer: {error}")
    except OSError as error:
        path_prefix = f"{error.filename}: " if error.filename else ""
        sys.exit(f"probetrack-sniffer: {path_prefix}{error.strerror or error}")


def _build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="probetrack-sniffer",
        description="Hears Wi-Fi probe requests, and sends their signal strength to probetrack.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, description: str) -> ArgumentParser:
        return commands.add_parser(
            name, help=description, description=description, allow_abbrev=False
        )

    join_parser = add_command("join", "join a site, with the line from its dashboard")
    join_parser.add_argument("url", metavar="URL")
    join_parser.add_argument("token", metavar="TOKEN")
    _add_state_option(join_parser)
    run_parser = add_command("run", "capture, and send readings to the site")
    install_parser = add_command(
        "install", "run as a systemd service from now on, with these options"
    )
    install_parser.add_argument("--print", action="store_true", help="only show the service file")
    doctor_parser = add_command("doctor", "check this sniffer, and name the fix for what is wrong")
    for command_parser in (run_parser, install_parser, doctor_parser):
        _add_capture_options(command_parser, with_capture_option=command_parser is run_parser)
    run_parser.add_argument("--spool-dir", type=Path, help="default: the state folder")
    for command_parser in (run_parser, doctor_parser):
        _add_state_option(command_parser)
        _add_standalone_options(command_parser)
    read_parser = add_command("read", "print captures' probe requests as one readings CSV")
    read_parser.add_argument(
        "captures",
        type=Path,
        nargs="+",
        metavar="CAPTURE",
        help="FILE or SNIFFER=FILE; - is standard input",
    )
    read_parser.add_argument(
        "--key-file", type=Path, help="default: a random key, so devices match only within a run"
    )
    read_parser.add_argument("--sniffer", help="default: the file's name")
    return parser


def _add_state_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--state-dir", type=Path, default=get_default_state_directory(), help="default: %(default)s"
    )


def _add_capture_options(parser: ArgumentParser, *, with_capture_option: bool) -> None:
    input_group = parser.add_argument_group(
        "input",
        "by default, standard input if it is piped, else the saved or the one spare USB adapter",
    ).add_mutually_exclusive_group()
    input_group.add_argument(
        "--interface",
        type=_parse_interface,
        action="append",
        metavar="NAME[=CHANNEL]",
        help="repeatable",
    )
    if with_capture_option:
        input_group.add_argument("--capture", type=Path, metavar="FILE", help="- is standard input")
    input_group.add_argument("--tzsp", type=IPv4Address, metavar="ROUTER_IP")
    add_argument = parser.add_argument
    add_argument(
        "--tzsp-port", type=_make_range_parser(1, 65_535), default=DEFAULT_PORT, metavar="PORT"
    )
    add_argument("--channel", type=_parse_channel, help="default: the site's")
    add_argument(
        "--hop", type=_parse_channels, metavar="1,6,11", help="hop, in step with other sniffers"
    )
    add_argument("--enrolled", action="store_true", help="also use enrolled devices' data frames")
    add_argument("--api-only", action="store_true", help="never connect to Redis")
    add_argument(
        "--spool-mb", type=_make_range_parser(1, 100_000), default=256, help="default: %(default)s"
    )


def _add_standalone_options(parser: ArgumentParser) -> None:
    add_argument = parser.add_argument_group("without joining, to a Redis of your own").add_argument
    for option, value_type, variable in (
        ("--redis-url", str, "PROBETRACK_REDIS_URL"),
        ("--site", str, "PROBETRACK_SITE"),
        ("--sniffer", str, "PROBETRACK_SNIFFER"),
        ("--key-file", Path, "PROBETRACK_KEY_FILE"),
    ):
        add_argument(
            option, type=value_type, default=os.environ.get(variable) or None, help=f"or {variable}"
        )
    add_argument(
        "--key-hour",
        type=_make_range_parser(0, 23),
        default=4,
        help="when the key changes, UTC; default: 4",
    )


def _make_range_parser(minimum: int, maximum: int) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        if not minimum <= int(text) <= maximum:
            raise ArgumentTypeError(f"{text} is outside {minimum}..{maximum}")
        return int(text)

    return parse_integer


def _parse_channel(text: str) -> int:
    if not (text.isdecimal() and get_frequency_mhz(int(text))):
        raise ArgumentTypeError(f"{text!r} is not a Wi-Fi channel")
    return int(text)


def _parse_channels(text: str) -> list[int]:
    return [_parse_channel(part.strip()) for part in text.split(",")]


def _parse_interface(text: str) -> tuple[str, int | None]:
    name, has_channel, channel = text.partition("=")
    if not 0 < len(os.fsencode(name)) < 16:
        raise ArgumentTypeError(f"{name!r} is not an interface name of 1 to 15 bytes")
    return name, _parse_channel(channel) if has_channel else None
