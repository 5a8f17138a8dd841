"""The table of open visits that the feed's messages maintain."""

from hypothesis import given, settings
from hypothesis import strategies as st

from probetrack.stream.feed import FeedMessage, LivePositionCache, merge_updates
from tests.support.live_feed import make_live_positions

VISITS = st.lists(st.integers(0, 6), max_size=5)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.tuples(VISITS, VISITS), min_size=1, max_size=8))
def test_merged_updates_leave_the_same_visits_as_one_at_a_time(steps):
    updates, expected = [], {}
    for timestamp, (updated_visits, ended_visits) in enumerate(steps):
        table = make_live_positions(
            [(1, 1)] * len(updated_visits), visits=updated_visits, timestamp=timestamp
        )
        updates.append(FeedMessage(False, table, [f"v{visit}" for visit in ended_visits]))
        expected |= {f"v{visit}": timestamp for visit in updated_visits}
        for visit in ended_visits:
            expected.pop(f"v{visit}", None)

    for messages in (updates, [merge_updates(updates)]):
        live_positions = LivePositionCache()
        for message in messages:
            live_positions.apply_message(message)
        assert dict(live_positions.get_open_visits().select("visit", "time").rows()) == expected


def test_pending_rows_are_bounded_without_a_reader():
    live_positions, update = (
        LivePositionCache(),
        FeedMessage(False, make_live_positions([(1, 1)] * 500), []),
    )
    for _ in range(1_000):
        live_positions.apply_message(update)
        assert live_positions.pending_row_count < 25_000
    assert len(live_positions.get_open_visits()) == 500
