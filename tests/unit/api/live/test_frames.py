from probetrack.api.live.frames import MAX_BUFFERED_FRAMES, Frame, FrameBuffer
from probetrack.stream.feed import FeedMessage
from tests.support.live_feed import make_live_positions


def test_the_buffer_evicts_the_oldest_frames():
    frames = [Frame(FeedMessage(False, make_live_positions([]), [])) for _ in range(200)]
    buffer = FrameBuffer()
    for frame in frames:
        buffer = buffer.append_frame(frame)

    assert buffer.get_frames_after(200) == ()
    assert buffer.get_frames_after(197) == tuple(frames[197:])
    assert buffer.get_frames_after(199 - MAX_BUFFERED_FRAMES) is None
