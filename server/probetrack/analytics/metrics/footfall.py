"""Estimate arrivals, which are additive over time, from person time and tracked visits.

Each local day has one total, by Little's law. It is divided among the day's five-minute windows by
conservation of people: arrivals = change in occupancy + departures. Neither step depends on the
range of a query.

Shapes use A for the number of areas, D for days and T for windows.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from probetrack.analytics.metrics.area_metrics import RollupSums, divide_or_nan
from probetrack.analytics.metrics.dwell import MIN_VISIT_COUNT
from probetrack.analytics.occupancy_model import Z_90, SiteOccupancyModels
from probetrack.analytics.parameters import FOOTFALL_PARAMETERS as PARAMETERS
from probetrack.analytics.periods import WINDOW_S
from probetrack.common.records import Bools, Floats

# A day's mean dwell may use this many days before it and after it.
POOLED_DAY_COUNT = 28
# If tracked visits cover this fraction of person time, any number of them gives the mean dwell.
_MIN_REPRESENTATIVE_FRACTION = 0.5
# For dwell with an Erlang-2 distribution, the departure rate is occupancy / mean dwell, filtered
# with a time constant of this fraction of the mean dwell (its renewal density).
_DEPARTURE_LAG = 0.25


class DailyFootfall(NamedTuple):
    """Each field is (A, D), and NaN where it is unknown."""

    untracked_visits: Floats
    start_people: Floats  # the visitors present at the start of the day
    mean_dwell_s: Floats
    relative_error: Floats  # the half-width of the 90% interval, over the day's visits


def estimate_daily_footfall(
    days: RollupSums, models: SiteOccupancyModels, boundary_people: Floats, is_open: Bools
) -> DailyFootfall:
    """Estimate each of the consecutive `days`, whose first area must be the site.

    `boundary_people` (A, D + 1) are the visitors present at the days' bounds. `is_open` (D,) marks
    the day in progress, whose visitors at its end have no tracked visit yet.
    """
    person_s = np.nan_to_num(days.estimate_visitor_seconds(models))
    untracked_s = np.maximum(person_s - days.values["visit_s"], 0)
    untracked_fraction = np.nan_to_num(divide_or_nan(untracked_s, person_s))
    mean_dwell_s, sample_size = _estimate_mean_dwell(
        np.array([days.values["visits"], days.values["visit_s"], person_s])
    )
    # Person time omits the rest of the visits that are open at the end of the day, and includes
    # the rest of those that were open at its start.
    start_people, end_people = boundary_people[:, :-1], boundary_people[:, 1:]
    boundary_visits = (1 - _DEPARTURE_LAG) * (
        end_people * np.where(is_open, 1, untracked_fraction) - start_people * untracked_fraction
    )
    untracked_visits = np.maximum(untracked_s / mean_dwell_s + boundary_visits, 0)

    people, _, high = days.estimate_occupancy(models)
    scale_error = np.nan_to_num(divide_or_nan(high - people, people))[0]
    variance = PARAMETERS.dwell_variance / np.maximum(sample_size, 1)
    variance += PARAMETERS.zone_std**2 * np.array([[a.zone is not None] for a in days.areas])
    relative_error = np.hypot(scale_error, Z_90 * np.sqrt(variance) * untracked_fraction)
    return DailyFootfall(
        np.where(untracked_s > 0, untracked_visits, 0), start_people, mean_dwell_s, relative_error
    )


def _estimate_mean_dwell(daily_sums: Floats) -> tuple[Floats, Floats]:
    """Return each day's mean dwell in seconds, and the number of visits that it is based on.

    `daily_sums` (3, A, D) has the tracked visits, their seconds, and all visitors' seconds. Earlier
    days are a prior. Later days are used only if that leaves the mean unknown.
    """
    padded = np.pad(daily_sums, [(0, 0), (0, 0), (POOLED_DAY_COUNT,) * 2])
    moving_sums = sliding_window_view(padded, POOLED_DAY_COUNT, axis=-1).sum(axis=-1)
    earlier, later = (
        moving_sums[..., : daily_sums.shape[-1]],
        moving_sums[..., -daily_sums.shape[-1] :],
    )
    estimates = []
    for prior in earlier, earlier + later:
        prior_weight = PARAMETERS.prior_visit_count / np.maximum(
            prior[0], PARAMETERS.prior_visit_count
        )
        visit_count, visit_s, person_s = daily_sums + prior_weight * prior
        # The site's tracked fraction, over the same days and with the same weights as the area.
        _, site_visit_s, site_person_s = daily_sums[:, :1] + prior_weight * prior[:, :1]
        is_known = (visit_count >= MIN_VISIT_COUNT) | (
            visit_s >= _MIN_REPRESENTATIVE_FRACTION * person_s
        )
        expected_s = person_s * divide_or_nan(site_visit_s, site_person_s)
        mean_s = divide_or_nan(shrink_tracked_seconds(visit_s, expected_s), visit_count)
        estimates.append(np.array([np.where(is_known & (mean_s > 0), mean_s, np.nan), visit_count]))
    mean_dwell_s, sample_size = np.where(np.isnan(estimates[0][0]), estimates[1], estimates[0])
    return mean_dwell_s, sample_size


def shrink_tracked_seconds(visit_s: Floats, expected_s: Floats) -> Floats:
    """Shrink an area's tracked time toward `expected_s`, its value at the site's tracked fraction.

    A few long visits dominate `visit_s`, whereas `expected_s` is measured from every phone.
    """
    weight = PARAMETERS.own_dwell_weight
    shrunk_s: Floats = visit_s**weight * expected_s ** (1 - weight)
    return shrunk_s


def compute_arrival_fractions(
    people: Floats, tracked_visits: Floats, start_people: Floats, mean_dwell_s: Floats
) -> Floats:
    """Return the fraction of a day's untracked visits that began in each window, (..., T).

    `people` (..., T) is NaN in an outage. `start_people` and `mean_dwell_s` are (...).
    """
    presence = np.nan_to_num(people)
    people = np.concatenate([start_people[..., None], people], axis=-1)
    known_indexes = np.where(np.isnan(people), 0, np.arange(people.shape[-1]))
    people = np.take_along_axis(people, np.maximum.accumulate(known_indexes, -1), -1)[..., 1:]
    # The harmonic mean is zero beside an empty window, so no arrival precedes the opening time.
    following = np.concatenate([people[..., 1:], people[..., -1:]], axis=-1)
    end_people = np.nan_to_num(divide_or_nan(2 * people * following, people + following))

    decay = np.exp(-WINDOW_S / (_DEPARTURE_LAG * mean_dwell_s))
    filtered_people, previous = np.empty_like(people), start_people
    for index in range(people.shape[-1]):
        previous = filtered_people[..., index] = decay * previous + (1 - decay) * people[..., index]
    departures = people.cumsum(axis=-1) * WINDOW_S / mean_dwell_s[..., None]
    departures -= _DEPARTURE_LAG * (filtered_people - start_people[..., None])

    cumulative = end_people - start_people[..., None] + departures - tracked_visits.cumsum(axis=-1)
    cumulative = np.maximum.accumulate(np.fmax(cumulative, 0), axis=-1)
    # The second term decides only if the first is zero all day.
    weights = np.diff(cumulative, axis=-1, prepend=0) * (presence > 0) + 1e-9 * presence
    return np.nan_to_num(divide_or_nan(weights, weights.sum(axis=-1, keepdims=True)))


def compute_timing_variance(visits: Floats, day_visits: Floats) -> Floats:
    """Return the squared half-width that dividing `day_visits` adds to the `visits` of a part."""
    other_fraction = 1 - np.nan_to_num(divide_or_nan(visits, day_visits), nan=1)
    variance: Floats = PARAMETERS.timing_variance * (visits + 1) * other_fraction.clip(0)
    return Z_90**2 * variance
