"""The interface of methods that estimate a position from a single burst."""

from typing import Protocol

from probetrack.common.records import Bools, Bursts, PositionArray


class Locator(Protocol):
    def locate(self, bursts: Bursts, online_mask: Bools, positions: PositionArray) -> None:
        """Fill in x, y, floor, accuracy, outside and method of each burst's POSITION row.

        The pipeline drops a row whose method is still NO_ANSWER. `online_mask` (S,) is False for an
        offline sniffer, whose missed detections carry no information.
        """
