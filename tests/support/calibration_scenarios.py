"""Surveys and traffic from a known path-loss law, independent of the product's radio code."""

import numpy as np

from probetrack.common.records import allocate_readings
from probetrack.radio.survey import Survey
from tests.support.rooms import SNIFFER_POSITIONS_M, START_TIME_S

SNIFFER_OFFSETS_DB = np.array([6.0, -5.0, 0.0, 3.0, -7.0, 3.0])


def compute_true_dbm(x, y, sniffers_m=SNIFFER_POSITIONS_M, up_m=1.3):
    """Return (N, S): -52 dBm at 1 m, an exponent of 2.2, and each sniffer's own offset."""
    sniffer_x, sniffer_y = np.array(sniffers_m, float).T
    range_m = np.sqrt((np.c_[x] - sniffer_x) ** 2 + (np.c_[y] - sniffer_y) ** 2 + up_m**2)
    return -52 - 22 * np.log10(range_m) + SNIFFER_OFFSETS_DB


def make_noisy_readings(dbm, time, device, seed=0, noise_db=2.0):
    """Return one noisy reading for each element of `dbm`, (N, S)."""
    readings = allocate_readings(dbm.size).reshape(dbm.shape)
    readings["time"], readings["device"] = np.c_[time], np.c_[device]
    readings["sniffer"] = np.arange(dbm.shape[1])
    readings["rssi"] = dbm + np.random.default_rng(seed).normal(0, noise_db, dbm.shape)
    return readings.ravel()


def make_grid_survey(
    rssi_function=compute_true_dbm,
    step_m=2.5,
    scans_per_point=4,
    device=lambda x, y: np.ones(len(x)),
):
    """Return a grid survey of ROOM. `device` maps positions to device numbers."""
    x, y = (axis.ravel().repeat(scans_per_point) for axis in np.mgrid[1:20:step_m, 1:15:step_m])
    readings = make_noisy_readings(
        rssi_function(x, y), START_TIME_S + 2.0 * np.arange(len(x)), device(x, y)
    )
    return Survey(readings, x.repeat(6), y.repeat(6), np.zeros(len(readings), np.int64))


def filter_survey(survey, selection):
    return Survey(*(column[selection] for column in survey))


def make_unlabelled_traffic(
    seed, burst_count=1_200, rssi_function=compute_true_dbm, start=START_TIME_S, duration_s=600.0
):
    """Return readings, x and y of bursts that each have a new address and a random gain."""
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(0, 20, burst_count), rng.uniform(0, 15, burst_count)
    dbm = rssi_function(x, y) + rng.normal(0, 5, (burst_count, 1))
    time = start + np.linspace(0, duration_s, burst_count)
    return make_noisy_readings(dbm, time, 1_000 + np.arange(burst_count), seed, 3.0), x, y


def update_site_sniffer(site, index, **changes):
    sniffers = list(site.sniffers)
    sniffers[index] = sniffers[index].model_copy(update=changes)
    return site.model_copy(update={"sniffers": sniffers})


def format_survey_csv(survey):
    rows = zip(survey.readings, survey.x_m, survey.y_m, strict=True)
    lines = (
        f"{reading['time']},s{reading['sniffer']},my-phone,{reading['rssi']:.1f},{x},{y},0\n"
        for reading, x, y in rows
    )
    return "time,sniffer,device,rssi,x,y,floor\n" + "".join(lines)
