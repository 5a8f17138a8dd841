"""A conventional implementation of the same pipeline, as a throughput baseline.

scapy dissects each frame, each probe is a stream entry, each device has a filterpy UKF, and
positions are inserted through the ORM. Its addresses are stable, and it computes no analytics.
"""

import time
from collections import defaultdict

import numpy as np
from filterpy.kalman import MerweScaledSigmaPoints, UnscentedKalmanFilter
from scapy.layers.dot11 import Dot11, RadioTap
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from benchmarks.synthetic_crowd import (
    DEPTH_M,
    SNIFFER_POSITIONS_M,
    WIDTH_M,
    Crowd,
    get_previous_noon,
)
from probetrack.common.records import Floats
from probetrack.connections import Backend
from probetrack.simulate.frames import build_probe_frame

STREAM_KEY = "baseline-pipeline"
PERIOD_S = 2.0


class Base(DeclarativeBase):
    pass


class Position(Base):
    __tablename__ = "baseline_positions"
    id: Mapped[int] = mapped_column(primary_key=True)
    device: Mapped[str] = mapped_column(index=True)
    time: Mapped[float]
    x: Mapped[float]
    y: Mapped[float]


def _predict_state(state: Floats, elapsed_s: float) -> Floats:
    """Apply constant-velocity motion to the state (x, y, velocity x, velocity y, gain)."""
    velocity_x, velocity_y = state[2:4]
    return state + elapsed_s * np.array([velocity_x, velocity_y, 0, 0, 0])


def _predict_rssi_dbm(state: Floats) -> Floats:
    """Apply the log-distance model with -40 dBm at 1 m and a path-loss exponent of 2.5."""
    position_m, gain_db = state[:2], state[4]
    squared_ranges_m2 = ((SNIFFER_POSITIONS_M - position_m) ** 2).sum(axis=1) + 1.3**2
    return gain_db - 40 - 12.5 * np.log10(squared_ranges_m2)


def _create_filter() -> UnscentedKalmanFilter:
    sigma_points = MerweScaledSigmaPoints(5, alpha=1.0, beta=2.0, kappa=-2.0)
    ukf = UnscentedKalmanFilter(
        5, len(SNIFFER_POSITIONS_M), PERIOD_S, _predict_rssi_dbm, _predict_state, sigma_points
    )
    ukf.x, ukf.P = np.array([WIDTH_M / 2, DEPTH_M / 2, 0, 0, 0]), np.diag([200.0, 100, 1, 1, 36])
    ukf.R *= 30
    return ukf


def measure_throughput(backend: Backend) -> tuple[float, float]:
    """Return readings per second: including frame parsing, and starting from the Redis stream."""
    start_time = get_previous_noon()
    readings = Crowd(200, PERIOD_S, new_addresses=False).generate_readings(
        start_time, start_time + 10
    )
    frames = [build_probe_frame(r["device"].tobytes()[:6], int(r["rssi"])) for r in readings]
    Base.metadata.create_all(backend.database)

    started_s = time.perf_counter()
    for reading, frame in zip(readings, frames, strict=True):
        packet = RadioTap(frame)
        entry = {"device": packet[Dot11].addr2, "rssi": packet.dBm_AntSignal}
        backend.redis.xadd(
            STREAM_KEY, entry | {"time": float(reading["time"]), "sniffer": int(reading["sniffer"])}
        )
    enqueued_s = time.perf_counter()
    _track_stream(backend)
    finished_s = time.perf_counter()

    backend.redis.delete(STREAM_KEY)
    Base.metadata.drop_all(backend.database)
    return len(frames) / (finished_s - started_s), len(frames) / (finished_s - enqueued_s)


def _track_stream(backend: Backend) -> None:
    filters: dict[str, UnscentedKalmanFilter] = defaultdict(_create_filter)
    rssi_by_device: dict[str, dict[int, float]] = defaultdict(dict)
    last_entry_id = "0"
    with Session(backend.database) as session:
        while reply := backend.redis.xread({STREAM_KEY: last_entry_id}, count=1_000):
            [(_, entries)] = reply
            last_entry_id, _ = entries[-1]
            for _, fields in entries:
                device = fields[b"device"].decode()
                rssi_by_device[device][int(fields[b"sniffer"])] = float(fields[b"rssi"])
                if len(rssi_by_device[device]) == len(SNIFFER_POSITIONS_M):
                    ukf = filters[device]
                    ukf.predict()
                    ukf.update(
                        np.array([rssi for _, rssi in sorted(rssi_by_device.pop(device).items())])
                    )
                    x, y = ukf.x[:2].tolist()
                    session.add(Position(device=device, time=float(fields[b"time"]), x=x, y=y))
            session.commit()
