from probetrack.site.days import DaySchedule, get_key_day_bounds


def test_keys_change_at_four_local_time_across_daylight_saving():
    four_on_28_october_2023 = 1698458400  # in Paris, where the clocks went back the next night

    start, end = get_key_day_bounds(four_on_28_october_2023 + 3600, DaySchedule("Europe/Paris"))

    assert (start, end - start) == (four_on_28_october_2023, 25 * 3600)
    assert get_key_day_bounds(start - 0.001, DaySchedule("Europe/Paris"))[1] == start
