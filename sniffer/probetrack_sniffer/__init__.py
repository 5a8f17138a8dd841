"""The probetrack sniffer agent: captures Wi-Fi probe requests and sends their RSSI."""

__version__ = "0.2.0"
