"""Collectives that are pending while MXNet's engine, and the program, go on."""

import os
import subprocess
import sys
import textwrap
import time

import mxnet as mx
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from test_examples import ON_TWO_RANKS

import roundel
import roundel.mxnet as hvd


def run_program(body, **variables):
    program = "import mxnet as mx, roundel.mxnet as hvd\nhvd.init()\n" + textwrap.dedent(body)
    return subprocess.run(
        [*ON_TWO_RANKS, sys.executable, "-c", program],
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )


@pytest.mark.parametrize("size", [2, 3])
def test_named_ops_start_in_any_order(job, size):
    def on_rank():
        rank, results = hvd.rank(), {}
        for number in np.random.default_rng(rank).permutation(60).tolist():
            x, name = mx.nd.full(1 + 1000 * (number % 7), number + rank), f"op{number}"
            result = hvd.allreduce_(x, name=name) if number % 2 else hvd.broadcast(x, 1, name)
            results[number] = (result * 2).max()
        return [results[number].asscalar() for number in range(60)]

    expected = [2 * number + (size - 1 if number % 2 else 2) for number in range(60)]
    assert job(size).run(on_rank) == [expected] * size


def test_a_result_can_be_read_while_an_earlier_op_is_pending(job):
    def on_rank():
        x = mx.nd.array([hvd.rank()])
        if hvd.rank() == 0:
            late = hvd.allreduce(x, name="late") + x
        early = hvd.allreduce(x, name="early").asscalar()
        gathered = hvd.allgather(x).asnumpy().tolist()
        if hvd.rank() == 1:
            late = hvd.allreduce(x, name="late") + x
        return early, gathered, late.asscalar()

    assert job(2).run(on_rank) == [(0.5, [0, 1], 0.5), (0.5, [0, 1], 1.5)]


def test_reads_and_writes_keep_the_programs_order(job):
    def on_rank():
        x, seen = mx.nd.zeros((256, 256)), []
        for _ in range(20):
            x += mx.nd.dot(mx.nd.ones((256, 256)), mx.nd.full((256, 256), hvd.rank() / 128))
            seen.append(x.min())
            total = hvd.allreduce(x, op=hvd.Sum, name="again")
            hvd.allreduce_(x, name="again")
            seen += [x.max(), total.min()]
        return [each.asscalar() for each in seen]

    for rank, seen in enumerate(job(2).run(on_rank)):
        assert seen == [v for step in range(20) for v in (step + 2 * rank, step + 1, 2 * step + 2)]


def test_a_fork_waits_for_what_is_pending(job):
    def on_rank():
        results = [hvd.allreduce(mx.nd.ones(1 << 20), op=hvd.Sum) for _ in range(4)]
        child = os.fork()
        if child == 0:
            os._exit(int(results[-1].asnumpy().min()))
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert job(2).run(on_rank) == [2, 2]


def test_shutdown_waits_for_what_is_pending(job):
    def on_rank():
        time.sleep(0.3 * hvd.rank())  # Rank 0 reaches shutdown before rank 1 has started anything.
        results = [hvd.allreduce(mx.nd.array([number + hvd.rank()])) for number in range(5)]
        hvd.shutdown()
        hvd.init()
        assert_array_equal(mx.nd.concat(*results, dim=0).asnumpy(), np.arange(5) + 0.5)

    job(2).run(on_rank)


def test_ops_that_a_shutdown_cuts_off_raise(job):
    def on_rank():
        results = [hvd.allreduce(mx.nd.ones(1), name=f"{hvd.rank()}.{i}") for i in range(3)]
        roundel.barrier()
        roundel.shutdown()
        for result in results:
            with pytest.raises(hvd.ShutdownError, match="Horovod has been shut down"):
                result.wait_to_read()
        roundel.init()

    job(2).run(on_rank)


def test_a_program_may_end_without_reading_its_results():
    done = run_program("""
        import time
        time.sleep(0.5 * hvd.rank())
        x = hvd.broadcast(mx.nd.array([7 + hvd.rank()]), 0)
        if hvd.rank() == 1:
            print("received", x.asscalar())
    """)
    assert done.returncode == 0, done.stderr
    assert "received 7.0" in done.stdout


def test_a_crash_with_a_pending_op_ends_the_job():
    done = run_program("""
        x = hvd.allreduce(mx.nd.ones(1), name=f"only on {hvd.rank()}")
        hvd.barrier()
        if hvd.rank() == 0:
            raise KeyError("the cause")
        x.wait_to_read()
    """)
    assert done.returncode == 1
    assert "KeyError: 'the cause'" in done.stderr


def test_the_naive_engine():
    body = "print('sum', hvd.allreduce_(mx.nd.ones(1), op=hvd.Sum).asscalar())"
    done = run_program(body, MXNET_ENGINE_TYPE="NaiveEngine")
    assert done.stdout.count("sum 2.0") == 2, done.stderr
