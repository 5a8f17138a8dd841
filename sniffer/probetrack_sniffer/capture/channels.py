"""Wi-Fi channel numbers and their frequencies."""


def get_frequency_mhz(channel: int) -> int:
    """Return the channel's centre frequency in MHz, or 0 for an invalid `channel`.

    A number that exists both in the 6 GHz band and in a lower band selects the lower band.
    """
    if channel == 14:
        return 2484
    if 1 <= channel < 14:
        return 2407 + 5 * channel
    if 32 <= channel <= 177 and channel % 4 == (0 if channel <= 144 else 1):
        return 5000 + 5 * channel
    if 14 < channel <= 233 and channel % 4 == 1:
        return 5950 + 5 * channel
    return 0


def get_channel_number(frequency_mhz: int) -> int:
    if frequency_mhz == 2484:
        return 14
    band_start_mhz = 2407 if frequency_mhz < 3000 else 5000 if frequency_mhz < 5950 else 5950
    return (frequency_mhz - band_start_mhz) // 5
