"""The launcher's host half, with stand-ins for the compiled functions."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from cute_vsum.launcher import Launch
from cute_vsum.plan.spec import KernelSpec, Step
from tests.fake_gpu import fake_gpu

PLAN = [Step(KernelSpec("sum", 90), (), 0)]
THREADS = 6


def call_at_once(launches):
    with ThreadPoolExecutor(len(launches)) as pool:
        list(pool.map(lambda launch: launch.run(()), launches))


def test_one_thread_loads_a_kernel_while_the_others_wait():
    events = []

    def function(*_):
        events.append("start")
        time.sleep(0.02)
        events.append("end")

    with fake_gpu(lambda spec: function):
        call_at_once([Launch(PLAN, 0), Launch(PLAN, 0)] * (THREADS // 2))
    assert events[:2] == ["start", "end"]
    assert len(events) == 2 * THREADS


def test_later_calls_run_side_by_side():
    calls, meeting = [], threading.Barrier(THREADS, timeout=60)
    with fake_gpu(lambda spec: lambda *_: calls.append(meeting.wait() if calls else -1)):
        (launch := Launch(PLAN, 0)).run(())
        call_at_once([launch] * THREADS)
    assert sorted(calls) == list(range(-1, THREADS))
