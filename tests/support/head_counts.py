"""A replayed crowd of known size, for head counts to agree or disagree with."""

import numpy as np

from tests.support.rooms import START_TIME_S, make_room_burst, write_readings

# The second of the replay's four five-minute windows.
WINDOW_START = int(START_TIME_S // 300 * 300)


def replay_stationary_devices(server, site_id, directory, device_count):
    bursts = [
        make_room_burst(WINDOW_START + offset_s + device / 10, device, 10, 7)
        for offset_s in range(-300, 900, 20)
        for device in range(device_count)
    ]
    path = write_readings(directory / "crowd.csv", np.concatenate(bursts))
    server.run_command("replay", path, "--site", site_id)
