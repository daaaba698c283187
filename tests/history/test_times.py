import time
from datetime import datetime
from math import inf

import pytest

from router.errors import InputError
from router.service.history.times import window

NOW = "2026-03-31 14:30:00"  # A Tuesday, two days after the clocks went forward.


@pytest.fixture(autouse=True)
def central_europe(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


def local(since, until=None):
    ends = window(since, until, datetime.fromisoformat(NOW).timestamp())
    return [f"{datetime.fromtimestamp(end):%m-%d %X}" for end in ends if abs(end) != inf]


@pytest.mark.parametrize(
    ("spellings", "meant"),
    [
        (["03:12", "3:12", " 3:12 AM ", "today 03:12", "01:12Z", "01:12 utc"], "03-31 03:12:00"),
        (
            ["03:12 CEST", "2026-03-31T03:12+02:00", "31.03.2026 03:12", "1774919520"],
            "03-31 03:12:00",
        ),
        (["1774919520000", "@1774919520", "3/31/2026 3:12am", "Mar 31 03:12"], "03-31 03:12:00"),
        (["15:00", "3pm", "yesterday 15:00", "Monday 3 PM", "3pm yesterday"], "03-30 15:00:00"),
        (
            ["yesterday", "YESTERDAY", "monday", "30 March", "2026-03-30", "20260330"],
            "03-30 00:00:00",
        ),
        (
            ["2h", "2H", "2 hours ago", "-2h", "120m", "1h60m", "last 2 hrs", "now-2h"],
            "03-31 12:30:00",
        ),
        (["1.5h", "1,5 h", "1 hour 30 minutes ago"], "03-31 13:00:00"),
        (["an hour ago", "last hour"], "03-31 13:30:00"),
        (["friday", "last Friday"], "03-27 00:00:00"),
        (["saturday noon"], "03-28 12:00:00"),
        (["today", "tuesday", "midnight"], "03-31 00:00:00"),
        (["december 24"], "12-24 00:00:00"),
        (["tomorrow"], "04-01 00:00:00"),
        (["0", "@0"], "01-01 01:00:00"),
        (["now"], "03-31 14:30:00"),
    ],
)
def test_every_spelling_of_a_time_means_the_same(spellings, meant):
    assert {each: local(each) for each in spellings} == {each: [meant] for each in spellings}


@pytest.mark.parametrize(
    ("since", "until", "meant"),
    [
        ("03:12", "03:12", ["03-31 03:12:00", "03-31 03:12:59"]),
        ("yesterday", "yesterday", ["03-30 00:00:00", "03-30 23:59:59"]),
        ("23:50", "00:10", ["03-30 23:50:00", "03-31 00:10:59"]),
        ("14:00", "15:00", ["03-31 14:00:00", "03-31 15:00:59"]),
        ("2026-03-05 03:10", "03:20:30", ["03-05 03:10:00", "03-05 03:20:30"]),
        ("sunday", "sunday", ["03-29 00:00:00", "03-29 23:59:59"]),
        ("2d", "03:12", ["03-29 14:30:00", "03-31 03:12:59"]),
        ("february", "february", ["02-01 00:00:00", "02-28 23:59:59"]),
    ],
)
def test_a_window_covers_both_its_ends_whole(since, until, meant):
    assert local(since, until) == meant


@pytest.mark.parametrize(
    ("since", "until", "cause"),
    [
        ("01/02/2026", None, "either way round"),
        ("03:12 IST", None, "time zone IST"),
        ("1h30", None, "a time of day or a length"),
        ("1,500s", None, "not a time"),
        ("1h", "2h", "later than"),
        *(
            (each, None, "not a time")
            for each in ("2", "soon", "25:00", "nan", "9" * 40, "1h" * 99)
        ),
    ],
)
def test_a_doubtful_time_is_refused_with_the_cause(since, until, cause):
    with pytest.raises(InputError, match=cause):
        local(since, until)
