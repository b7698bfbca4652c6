import numpy as np
import pytest
from harness import reinitialized
from reference import LARGE

import roundel
from roundel import ProcessSet, Sum, add_process_set, global_process_set, remove_process_set

ONE = np.ones(1)


def subset_collectives():
    me = roundel.rank()
    odd = add_process_set([3, 1])
    assert str(odd) == "ProcessSet(process_set_id=1, ranks=[1, 3], mpi_comm=None)"
    assert (odd.size(), odd.included()) == (2, me in (1, 3))
    mine = np.full(2, float(me))
    if odd.included():
        assert odd.rank() == me // 2
        assert roundel.allreduce(mine, process_set=odd).tolist() == [2, 2]
        assert roundel.broadcast(mine, 3, process_set=odd).tolist() == [3, 3]
        assert roundel.broadcast_object(me, 3, process_set=odd) == 3
        assert roundel.allgather(mine, process_set=odd).tolist() == [1, 1, 3, 3]
        assert roundel.alltoall(mine, process_set=odd).tolist() == [1, 3]
        assert roundel.reducescatter(mine, op=Sum, process_set=odd).tolist() == [4]
        with pytest.raises(ValueError, match="root_rank is 0"):
            roundel.broadcast(mine, 0, process_set=odd)
        # Several laps of the log, while the others read it only because they are woken to.
        for _ in range(20_000):
            roundel.barrier(odd)
    else:
        with pytest.raises(ValueError, match="not in the process set of ranks 1, 3"):
            roundel.allreduce(mine, process_set=odd)
        with pytest.raises(ValueError, match="is not in"):
            odd.rank()
    handle = roundel.allreduce_async(ONE, op=Sum)
    assert roundel.synchronize(handle) == 4
    assert remove_process_set(odd)


def test_collectives_within_a_set(job):
    job(4).run(subset_collectives)


def adding_and_removing():
    with reinitialized():
        first, second, third = (add_process_set(ranks) for ranks in ([0], [1, 2], [0, 2]))
        pending = roundel.rank() == 1 and roundel.allreduce_async(ONE, process_set=second)
        assert remove_process_set(second)
        assert remove_process_set(first)
        if pending:
            with pytest.raises(ValueError, match="its process set was removed"):
                roundel.synchronize(pending)
        assert (first.process_set_id, first.size(), first.rank()) == (None, None, None)
        assert not remove_process_set(first)
        assert not remove_process_set(global_process_set)
        with pytest.raises(TypeError, match="is not registered"):
            roundel.allreduce(ONE, process_set=first)
        # Freed ids come back oldest first.
        assert add_process_set(first) is first
        assert [first.process_set_id, add_process_set([0, 1]).process_set_id] == [2, 1]

        for ranks, words in [
            ([0, 2], "already form process set 3"),
            ([0, 1, 2], "already form global_process_set"),
            ([1, 1], "distinct"),
            ([3], "from 0 to 2"),
            ([], "one or more"),
            ([1, 2 + roundel.rank()], r"\(1, 2\) on rank 0; \(1, 3\) on rank 1"),
            ("01", "iterable of ranks"),
        ]:
            with pytest.raises(ValueError, match=words):
                add_process_set(ranks)
        assert add_process_set([1, 2]).process_set_id == 4
    assert third.process_set_id is None


def test_adding_and_removing(job):
    job(3).run(adding_and_removing)


def static_sets():
    me = roundel.rank()
    with reinitialized():
        roundel.shutdown()
        assert global_process_set.ranks == []
        with pytest.raises(ValueError, match="has not been initialized"):
            global_process_set.size()
        with pytest.raises(ValueError, match="process_sets"):
            roundel.init(process_sets=[ProcessSet([me])])

        low, high = ProcessSet([0, 1]), ProcessSet([1, 2])
        with pytest.raises(ValueError, match="already form"):
            roundel.init(process_sets=[ProcessSet([0, 1]), ProcessSet([0, 1]), ProcessSet([1, 2])])
        roundel.init(process_sets=[low, high])
        roundel.init(process_sets="DYNAMIC")
        assert (low.process_set_id, high.process_set_id) == (1, 2)
        assert global_process_set.ranks == [0, 1, 2]
        with pytest.raises(ValueError, match="add_process_set"):
            roundel.init(process_sets=[ProcessSet([2])])
        with pytest.raises(ValueError, match="needs MPI"):
            roundel.init(comm=[0])


def test_static_sets(job):
    job(3).run(static_sets)


def without_the_non_member():
    with reinitialized():
        pair = add_process_set([0, 1])
        if not pair.included():
            return
        with pytest.raises(roundel.ShutdownError, match="shut down by rank 2"):
            roundel.barrier()
        for _ in range(10_000):
            roundel.barrier(pair)
        assert (roundel.allreduce(np.ones(LARGE), op=Sum, process_set=pair) == 2).all()


def test_a_set_outlives_a_non_member_that_has_shut_down(job):
    job(3).run(without_the_non_member)


def after_a_failed_join():
    me = roundel.rank()
    with reinitialized():
        pair = add_process_set([0, 2])
        if me != 0:
            roundel.allreduce(ONE, name="passes once rank 0 has joined")
        if me == 1:
            return None
        with pytest.raises(roundel.ShutdownError):
            roundel.join() if me == 0 else roundel.barrier()
        return roundel.allreduce(ONE + me, op=Sum, process_set=pair)[0]


def test_a_rank_whose_join_failed_counts_again(job):
    assert job(3).run(after_a_failed_join) == [4, None, 4]
