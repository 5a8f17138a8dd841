"""Adapter selection and restoration, on tap devices with fakes of sysfs, procfs and `iw`."""

import shutil
import time
from contextlib import closing

import pytest

from probetrack_sniffer.capture import adapters, interfaces, radio
from probetrack_sniffer.capture.radio import ChannelSchedule, Radio
from probetrack_sniffer.commands.install import select_adapters
from probetrack_sniffer.errors import SnifferError
from tests.support.network_namespaces import (
    ARPHRD_ETHER,
    ARPHRD_RADIOTAP,
    TapDevice,
    create_network_namespace,
)
from tests.support.network_namespaces import in_namespace as in_namespace
from tests.support.servers import wait_until

ADDRESS, OTHER_ADDRESS = "00:00:5e:00:53:01", "00:00:5e:00:53:02"
PHY_INFO = """Wiphy phy0
\tSupported interface modes:
\t\t * managed
\t\t * AP/VLAN
{supports_monitor}\t\t * P2P-client
\tBand 1:
\tsoftware interface modes (can always be added):
\t\t * monitor
"""


class FakeMachine:
    def __init__(self, directory, call_in_namespace):
        self.call_in_namespace, self.state_directory = call_in_namespace, directory / "state"
        self.sysfs, self.procfs = directory / "sys", directory / "proc"
        self.taps, self.info, self.mode_changes = {}, {}, []
        self.monitor_support, self.rejects_monitor = {}, False
        self.procfs.mkdir()
        (self.procfs / "dev").touch()
        self.set_default_route(None)

    def add_adapter(
        self, name, address, *, bus="usb", supports_monitor=True, info="type managed", up=True
    ):
        self.taps[name] = self.call_in_namespace(TapDevice, ARPHRD_ETHER, name)
        self.call_in_namespace(interfaces.set_link_state, name, up)
        self.info[name], self.monitor_support[name] = info, supports_monitor
        for child in "phy80211", "device":
            (self.sysfs / name / child).mkdir(parents=True)
        (self.sysfs / name / "phy80211" / "macaddress").write_text(f"{address}\n")
        (self.sysfs / name / "device" / "subsystem").symlink_to(self.sysfs / "bus" / bus)

    def remove_adapters(self):
        while self.taps:
            name, tap = self.taps.popitem()
            tap.close()
            shutil.rmtree(self.sysfs / name)

    def set_default_route(self, name, operstate="up"):
        table = "Iface Destination Gateway Flags RefCnt Use Metric Mask\n"
        if name:
            table += f"{name} 00000000 010200C0 0003 0 0 100 00000000\n"
            (self.sysfs / name).mkdir(parents=True, exist_ok=True)
            (self.sysfs / name / "operstate").write_text(f"{operstate}\n")
        (self.procfs / "route").write_text(table)

    def run_iw(self, *arguments):
        match arguments:
            case "dev", name, "info":
                return f"Interface {name}\n\t{self.info[name]}\n\twiphy {name[-1]}\n"
            case phy, "info":
                is_supported = self.monitor_support[phy.replace("phy#", "wlan")]
                return PHY_INFO.format(supports_monitor="\t\t * monitor\n" * is_supported)
            case "dev", name, "set", "type", mode:
                self.mode_changes.append((name, mode))
                if self.rejects_monitor:
                    raise SnifferError("Device or resource busy (-16)")
                self.taps[name].set_hardware_type(
                    ARPHRD_RADIOTAP if mode == "monitor" else ARPHRD_ETHER
                )
        return ""

    def open_radio(self, name=None):
        schedule = ChannelSchedule(time.time, lambda _: 1)
        return closing(
            self.call_in_namespace(Radio, name, schedule, self.state_directory, with_data=False)
        )

    def read_state(self, name):
        return self.call_in_namespace(interfaces.read_state, name)


@pytest.fixture
def machine(in_namespace, tmp_path, monkeypatch):
    fake_machine = FakeMachine(tmp_path, in_namespace)
    monkeypatch.setattr(interfaces, "SYSFS_NET", fake_machine.sysfs)
    monkeypatch.setattr(interfaces, "PROC_NET", fake_machine.procfs)
    monkeypatch.setattr(interfaces, "_run_iw", fake_machine.run_iw)
    monkeypatch.setattr(radio, "RETRY_INTERVAL_S", 0.1)
    yield fake_machine
    fake_machine.remove_adapters()


@pytest.mark.parametrize(
    ("options", "route", "expected_problem"),
    [
        ({}, [None], "no default route"),
        ({}, ["eth0", "down"], "no default route"),
        ({}, ["wg0", "unknown"], "no default route"),
        ({}, ["wlan0"], "carries this machine's network"),
        ({"info": "ssid shop\n\ttype managed"}, ["eth0"], "carries this machine's network"),
        ({"info": "type AP"}, ["eth0"], "carries this machine's network"),
        ({"bus": "sdio"}, ["eth0"], "built in"),
        ({"supports_monitor": False}, ["eth0"], "does not support monitor mode"),
    ],
)
def test_an_unsuitable_radio_is_not_modified(machine, options, route, expected_problem):
    machine.add_adapter("wlan0", ADDRESS, **options)
    machine.set_default_route(*route)

    with machine.open_radio() as opened_radio:
        assert expected_problem in opened_radio.problem
        assert machine.read_state("wlan0").is_up
    assert machine.mode_changes == []


def test_a_second_interface_of_the_uplink_radio_is_not_selected(machine):
    machine.add_adapter("wlan0", ADDRESS)
    machine.add_adapter("wlan1", ADDRESS)
    machine.set_default_route("wlan0")

    with pytest.raises(SnifferError, match="wlan1 shares its radio"):
        machine.call_in_namespace(adapters.find_radio)


def test_a_named_radio_without_monitor_mode_is_refused(machine):
    machine.add_adapter("wlan0", ADDRESS, supports_monitor=False)

    with pytest.raises(interfaces.UnusableInterfaceError, match="does not support monitor mode"):
        machine.open_radio("wlan0")

    assert machine.read_state("wlan0").is_up
    assert machine.mode_changes == []


def test_a_spare_adapter_is_selected_and_saved_once_the_uplink_connects(machine):
    machine.add_adapter("wlan0", OTHER_ADDRESS)
    machine.add_adapter("wlan1", ADDRESS)

    with machine.open_radio() as opened_radio:
        machine.set_default_route("wlan0")
        wait_until(lambda: opened_radio.problem is None)

    assert machine.mode_changes == [("wlan1", "monitor"), ("wlan1", "managed")]
    machine.set_default_route(None)
    assert (
        machine.call_in_namespace(adapters.find_interface, None, machine.state_directory) == "wlan1"
    )


@pytest.mark.parametrize("requested_name", [None, "wlan1"])
def test_the_installed_adapter_is_used_after_the_names_swap_at_boot(machine, requested_name):
    machine.add_adapter("wlan0", OTHER_ADDRESS)
    machine.add_adapter("wlan1", ADDRESS)
    machine.set_default_route("wlan0")
    requested_names = [requested_name] if requested_name else []
    machine.call_in_namespace(select_adapters, requested_names, machine.state_directory)
    machine.remove_adapters()
    machine.set_default_route(None)
    machine.add_adapter("wlan1", OTHER_ADDRESS)

    with machine.open_radio(requested_name) as opened_radio:
        assert f"{ADDRESS} is missing" in opened_radio.problem
        machine.add_adapter("wlan0", ADDRESS, up=False)
        wait_until(lambda: opened_radio.problem is None)
        assert machine.mode_changes == [("wlan0", "monitor")]


@pytest.mark.parametrize("is_up", [True, False])
def test_close_restores_the_initial_state_even_after_a_reset(machine, monkeypatch, caplog, is_up):
    monkeypatch.setattr(radio, "IDLE_TIMEOUT_S", 0.1)
    machine.add_adapter("wlan0", ADDRESS, up=is_up)
    initial_state = machine.read_state("wlan0")

    with machine.open_radio("wlan0"):
        wait_until(lambda: "resetting" in caplog.text)
        assert machine.read_state("wlan0").is_monitor

    assert machine.read_state("wlan0") == initial_state


@pytest.mark.parametrize("failing_step", ["set type", "capture"])
def test_a_failure_restores_the_initial_state(machine, monkeypatch, failing_step):
    def refuse_capture(*_):
        raise SnifferError("cannot capture")

    monkeypatch.setattr(radio, "DWELL_S", 1e9)  # No retry during the test.
    monkeypatch.setattr(radio, "CaptureSocket", refuse_capture)
    machine.rejects_monitor = failing_step == "set type"
    machine.add_adapter("wlan0", ADDRESS)
    initial_state = machine.read_state("wlan0")

    with machine.open_radio("wlan0") as opened_radio:
        assert opened_radio.problem.startswith("cannot")
        assert machine.mode_changes[0] == ("wlan0", "monitor")
        assert machine.read_state("wlan0") == initial_state


def test_restore_ignores_the_same_index_in_another_namespace(in_namespace):
    with closing(in_namespace(TapDevice)), create_network_namespace() as in_other_namespace:
        down_state = in_namespace(interfaces.read_state, "mon0")
        with closing(in_other_namespace(TapDevice)):
            in_other_namespace(interfaces.set_link_state, "mon0", True)

            in_other_namespace(interfaces.restore_state, down_state)

            other_state = in_other_namespace(interfaces.read_state, "mon0")
    assert other_state.identity.interface_index == down_state.identity.interface_index
    assert other_state.is_up


def test_restore_ignores_another_adapter_with_the_same_index(machine):
    machine.add_adapter("wlan0", ADDRESS, up=False)
    down_state = machine.read_state("wlan0")
    machine.call_in_namespace(interfaces.set_link_state, "wlan0", True)
    (machine.sysfs / "wlan0" / "phy80211" / "macaddress").write_text(OTHER_ADDRESS)

    machine.call_in_namespace(interfaces.restore_state, down_state)

    assert machine.read_state("wlan0").is_up


def test_interface_calls_fail_outside_the_test_namespace(in_namespace):
    with closing(in_namespace(TapDevice)), pytest.raises(AssertionError, match="only inside"):
        interfaces.is_up("mon0")
