"""The spool's ordering, size limits and crash recovery."""

import random
import shutil

import pytest

from probetrack_sniffer.errors import SnifferError
from probetrack_sniffer.protocol.batch import RECORD, Batch
from probetrack_sniffer.transport import spool as spool_module
from probetrack_sniffer.transport.spool import Spool


def make_batch(sequence, *timestamps):
    records = b"".join(
        RECORD.pack(timestamp, sequence, 0, -50, 0, 0, False) for timestamp in timestamps
    )
    return Batch(1, sequence, max(timestamps, default=0.0), records, {})


def drain_spool(spool):
    sequences = []
    while batches := spool.peek_batches(0):
        sequences += [batch.sequence for batch in batches]
        spool.remove_batches(batches)
    return sequences


def test_nothing_is_written_while_the_transport_keeps_up(tmp_path):
    spool = Spool(tmp_path, 2**20)
    for sequence in range(100):
        spool.put_batch(make_batch(sequence, 1.0))
        assert drain_spool(spool) == [sequence]
    assert [path.name for path in tmp_path.iterdir()] == ["lock"]


@pytest.mark.parametrize("seed", range(20))
def test_the_server_gets_every_batch_in_order_through_failures_and_restarts(tmp_path, seed):
    rng, spool, received_sequences, in_flight = random.Random(seed), Spool(tmp_path, 50_000), [], []
    for sequence in range(300):
        spool.put_batch(make_batch(sequence, 1.0), is_transport_down=rng.random() < 0.3)
        action = rng.choice(["peek", "peek", "sent", "sent", "sent but timed out", "restart", None])
        if action == "peek":
            in_flight = spool.peek_batches(0)
        elif action == "restart":
            spool.close()
            spool, in_flight = Spool(tmp_path, 50_000), []
        elif action:
            received_sequences += [batch.sequence for batch in in_flight]
            spool.remove_batches(in_flight if action == "sent" else [])
    kept_sequences = []
    for sequence in received_sequences + drain_spool(
        spool
    ):  # Discard duplicates, as the server does.
        if not kept_sequences or sequence > kept_sequences[-1]:
            kept_sequences.append(sequence)
    assert kept_sequences == list(range(300))
    assert not list(tmp_path.glob("*.spool"))


def test_a_full_spool_drops_the_oldest_batches_and_persists_the_count(tmp_path):
    spool = Spool(tmp_path, 20_000)
    for sequence in range(1_000):
        spool.put_batch(make_batch(sequence, 1.0, 2.0), is_transport_down=True)
        assert sum(path.stat().st_size for path in tmp_path.glob("*.spool")) <= 20_000
    spool.close()

    spool = Spool(tmp_path, 20_000)
    kept_sequences = drain_spool(spool)

    assert kept_sequences == list(range(kept_sequences[0], 1_000))
    assert spool.drop_counts == {"dropped_spool_full": 2 * kept_sequences[0]}


def test_a_torn_write_loses_only_the_last_batch(tmp_path):
    spool = Spool(tmp_path, 2**20)
    for sequence in range(3):
        spool.put_batch(make_batch(sequence, 1.0), is_transport_down=True)
    spool.close()
    [path] = tmp_path.glob("*.spool")
    path.write_bytes(path.read_bytes()[:-7])

    spool = Spool(tmp_path, 2**20)
    spool.put_batch(make_batch(3, 1.0), is_transport_down=True)

    assert drain_spool(spool) == [0, 1, 3]
    assert spool.drop_counts == {"damaged_in_spool": 1}
    with pytest.raises(SnifferError, match="already running"):
        Spool(tmp_path, 2**20)


def test_with_no_disk_the_spool_is_bounded_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(spool_module, "MAX_MEMORY_BYTES", 10_000)
    spool = Spool(tmp_path / "gone", 2**20)
    shutil.rmtree(tmp_path / "gone")
    for sequence in range(100):
        spool.put_batch(make_batch(sequence, 1.0), is_transport_down=True)

    kept_sequences = drain_spool(spool)

    assert kept_sequences == list(range(spool.drop_counts["dropped_spool_full"], 100))
    assert 0 < len(kept_sequences) < 100
