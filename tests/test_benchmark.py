"""The benchmark's sides run one at a time, over the same stretch of time."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks import turns


def take_turns(monkeypatch, *works):
    monkeypatch.setattr(turns, "POLL_SECONDS", 0.001)
    shares = [turns.NOT_STARTED] * len(works)

    def go(work, seat):
        with seat.taken():
            work(seat)

    with ThreadPoolExecutor(len(works)) as pool:
        return [pool.submit(go, work, turns.Seat(number, shares)) for number, work in enumerate(works)]


def working(name, batches, diary):
    def work(seat):
        for batch in range(batches):
            seat.wait_at(batch / batches)
            diary.append(name)
            time.sleep(0.01)  # room for another side to cut in
            diary.append(name.upper())

    return work


def test_the_side_that_has_done_least_goes_next(monkeypatch):
    diary = []
    take_turns(monkeypatch, working("a", 2, diary), working("b", 4, diary))
    assert "".join(diary) == "aAbBbBaAbBbB"


def test_a_side_that_fails_holds_no_other_up(monkeypatch):
    diary = []
    failed, _ = take_turns(monkeypatch, lambda seat: 1 / 0, working("b", 2, diary))
    assert "".join(diary) == "bBbB"
    with pytest.raises(ZeroDivisionError):
        failed.result()
