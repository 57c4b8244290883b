import pytest

from models.world import VirtualRuntime, World
from tenure.waiting import CoalescingTask, Pool


@pytest.mark.spec("COPY-7")
@pytest.mark.parametrize("requests", [1, 2, 3])
def test_requests_during_a_run_share_one_more_run_after_it(requests):
    world, began = World(), []
    runtime = VirtualRuntime(world)
    task = CoalescingTask(
        runtime, Pool(runtime, 4), lambda: (began.append(world.now), runtime.sleep(1))
    )
    task.request()
    world.settle()

    for _ in range(requests):
        task.request()
    world.sleep(10)
    task.request()
    world.sleep(10)

    assert began == [0, 1, 10]


@pytest.mark.spec("COPY-7", "ROUTE-10")
def test_a_thread_that_could_not_start_is_made_good_by_the_next_request(monkeypatch):
    def refuse(task):
        raise RuntimeError("can't start new thread")

    world, runs = World(), []
    runtime = VirtualRuntime(world)
    task = CoalescingTask(runtime, Pool(runtime, 4), lambda: runs.append(world.now))
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "spawn", refuse)
        task.request()

    task.request()
    world.sleep(10)

    assert runs == [0]
