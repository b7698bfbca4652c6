"""`meet`, from real ranks under the real launcher."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest
from launching import DEADLINE, environment, launch, lines_of, python, read_text, running

from roundel.runtime.rendezvous import get_env_rank_and_size, meet, name_ranks

OLD_SYSTEM = "del os.pidfd_open, os.memfd_create\n"
SYSTEMS = pytest.mark.parametrize("system", ["", OLD_SYSTEM], ids=["new", "old"])


def ranks(source, system=""):
    imports = (
        "import json\n"
        "from roundel.errors import PeerLostError\n"
        "from roundel.runtime.descriptors import is_ready\n"
        "from roundel.runtime.rendezvous import meet\n"
    )
    return python(system + imports + textwrap.dedent(source))


def succeed(size, source, system=""):
    job = launch(size, *ranks(source, system))
    assert job.returncode == 0, job.stderr
    return job


def test_ranks_learn_their_places_and_share_one_new_file_per_generation():
    job = succeed(
        3,
        """
        first = meet(0, {}, 0)
        second = meet(1, {}, 0)
        os.pwrite(first.memory_fd, bytes([rank + 1]), rank)
        meet(2, {}, 0)
        assert os.pread(first.memory_fd, 9, 0) == bytes([1, 2, 3])
        assert os.fstat(second.memory_fd).st_size == 0
        assert first.pids[rank] == os.getpid() and len(first.life_fds) == 3
        assert not any(map(os.get_inheritable, [first.memory_fd, *first.life_fds]))
        assert b"roundel" in open(f"/proc/{first.launcher_pid}/cmdline", "rb").read()
        names = "rank size local_rank local_size cross_rank cross_size".split()
        print(json.dumps([getattr(first, name) for name in names]))
        """,
    )
    for rank in range(3):
        assert json.loads(*lines_of(rank, job.stdout)) == [rank, 3, rank, 3, 0, 1]


def test_cores_are_those_that_the_ranks_have_between_them():
    succeed(
        2,
        """
        from roundel.runtime.cores import usable_cores
        cpus = sorted(os.sched_getaffinity(0))[:2]
        os.sched_setaffinity(0, cpus[:1])
        assert meet(0, {}, 0).cores == 1
        os.sched_setaffinity(0, [cpus[-rank]])
        assert meet(1, {}, 0).cores == usable_cores(cpus)
        """,
    )


@SYSTEMS
def test_many_generations_leak_nothing(system):
    succeed(
        2,
        """
        meeting = meet(0, {}, 0)
        count = lambda pid: len(os.listdir(f"/proc/{pid}/fd"))
        ours, launchers = count("self"), count(meeting.launcher_pid)
        for generation in range(1, 200):
            meeting.close()
            meeting.close()
            meeting = meet(generation, {}, 0)
        assert count("self") == ours
        assert count(meeting.launcher_pid) < launchers + 10
        """,
        system,
    )


@SYSTEMS
def test_a_life_descriptor_tells_of_death_and_of_nothing_else(system):
    succeed(
        2,
        """
        first = meet(0, {}, 0)
        if rank == 1:
            if os.fork() == 0:  # A child that lives on must not hide the death.
                first.close()
                signal.pause()
            first.close()
        second = meet(1, {}, 0)
        assert rank == 1 or not is_ready(first.life_fds[1])
        meet(2, {}, 0)
        assert rank == 1 or is_ready(first.life_fds[1], 50)
        """,
        system,
    )


def test_a_disagreement_raises_on_every_rank_and_the_job_can_go_on():
    job = succeed(
        3,
        """
        for generation, agreed in ((0, {"simd": "avx2" if rank == 1 else "auto"}), (rank, {})):
            try:
                meet(generation, agreed, 0)
            except ValueError as error:
                print(error)
        meet(0, {"simd": "auto"}, 0)
        """,
    )
    for rank in range(3):
        values, generations = lines_of(rank, job.stdout)
        assert "simd: it is 'auto' on ranks 0, 2; 'avx2' on rank 1." in values
        assert "init() calls: it is 0 on rank 0; 1 on rank 1" in generations


def test_a_rank_that_exits_without_arriving_is_named():
    job = launch(3, *ranks("rank == 1 or meet(0, {}, 0)"))
    assert job.returncode == 1
    assert "PeerLostError: init() cannot finish: rank 1 exited with status 0" in job.stderr


def test_a_late_rank_earns_warnings_and_is_waited_for():
    source = "rank == 0 and input(); meet(0, {}, 0.05)"
    with running(2, *ranks(source)) as launcher:
        for _ in range(2):
            assert " s for rank 0." in read_text(launcher.stderr)
        launcher.communicate("\n")
        assert launcher.returncode == 0


def test_ctrl_c_ends_the_wait_and_the_rank_can_arrive_again():
    source = """
        if rank == 0:
            input()
        else:
            print(os.getpid())
            before = os.listdir("/proc/self/fd")
            try:
                meet(0, {}, 0.05)
            except KeyboardInterrupt:
                print(os.listdir("/proc/self/fd") == before)
        meet(0, {}, 0)
    """
    with running(2, *ranks(source)) as launcher:
        pid = int(read_text(launcher.stdout))
        assert "still waiting" in read_text(launcher.stderr)
        os.kill(pid, signal.SIGINT)
        assert read_text(launcher.stdout) == "True"
        launcher.communicate("\n")
        assert launcher.returncode == 0


@SYSTEMS
def test_a_child_cannot_take_its_parents_rank(system):
    job = succeed(
        2,
        """
        meet(0, {}, 0).close()
        if os.fork() == 0:
            try:
                meet(1, {}, 0)
            except RuntimeError as error:
                print(error)
            os._exit(0)
        os.wait()
        meet(1, {}, 0)
        """,
        system,
    )
    assert "is rank 1 already" in lines_of(1, job.stdout)[0]


def test_a_script_can_run_one_program_after_another():
    job = launch(2, "sh", "-c", '"$@" && "$@"', "sh", *ranks("print(meet(0, {}, 0).size)"))
    assert lines_of(1, job.stdout) == ["2", "2"], job.stderr


@SYSTEMS
def test_without_a_launcher_the_job_has_one_rank(system):
    source = """
        meeting = meet(0, {"simd": "auto"}, 0)
        assert (meeting.rank, meeting.size, meeting.launcher_pid) == (0, 1, 0)
        assert meeting.pids == [os.getpid()] and meeting.cores >= 1
        status = os.fstat(meeting.memory_fd)
        assert (status.st_size, status.st_nlink) == (0, 0)
        assert not is_ready(*meeting.life_fds)
    """
    env = environment(ROUNDEL_RANK="0")
    subprocess.run(ranks(source, system), env=env, check=True, timeout=DEADLINE)


@pytest.mark.parametrize(
    "variable",
    ["HOROVOD_SIZE", "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"],
)
def test_another_launcher_never_gives_lone_jobs(monkeypatch, variable):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv(variable, "4")
    with pytest.raises(RuntimeError, match=f"{variable}=4.*roundel run -np 4"):
        meet(0, {}, 0)
    monkeypatch.setenv("ROUNDEL_SIZE", "1")
    meet(0, {}, 0).close()


def test_a_slurm_batch_script_is_no_launcher(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_PROCID", "0")
    meet(0, {}, 0).close()


def test_rank_and_size_from_the_environment(monkeypatch):
    assert get_env_rank_and_size() == (0, 1)
    for rank, prefix in enumerate(("PMI", "OMPI_COMM_WORLD", "HOROVOD")):
        monkeypatch.setenv(f"{prefix}_RANK", str(rank))
        with pytest.raises(RuntimeError, match=f"{prefix}_SIZE"):
            get_env_rank_and_size()
        monkeypatch.setenv(f"{prefix}_SIZE", "3")
        assert get_env_rank_and_size() == (rank, 3)


def test_naming_ranks():
    assert name_ranks([2]) == "rank 2"
    assert name_ranks([9, 0, 1, 4, 5, 6, 7]) == "ranks 0, 1, 4-7, 9"


def test_a_rank_does_not_load_the_launcher():
    source = (
        "import sys, roundel.launch, roundel.runtime.rendezvous\n"
        "assert not {'cloudpickle', 'roundel.launch.supervisor'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", source], check=True, timeout=DEADLINE)
