"""Device categories, which determine the metrics that a device contributes to."""

from collections.abc import Mapping
from enum import StrEnum


class Category(StrEnum):
    VISITOR = "visitor"  # counts in every metric
    STAFF = "staff"  # counts in occupancy and heat, but not in visits, dwell or flows
    ASSET = "asset"  # never counts as a person


# The category of each enrolled device, by the `device` of its readings.
type DeviceCategories = Mapping[int, Category]
