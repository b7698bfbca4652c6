"""The helpers that exist only for old programs."""

import os
import threading
from pathlib import Path

import pytest

import roundel
from horovod.common import exceptions, util
from horovod.runner.util.threads import in_thread


def test_exceptions_carry_their_arguments():
    assert issubclass(roundel.MismatchError, exceptions.HorovodInternalError)
    interrupt = exceptions.HostsUpdatedInterrupt(skip_sync=True)
    assert isinstance(interrupt, RuntimeError)
    assert interrupt.skip_sync is True
    error = exceptions.HorovodVersionMismatchError("torch", "2.2", "2.1")
    assert isinstance(error, ImportError)
    assert (error.name, error.version, error.installed_version) == ("torch", "2.2", "2.1")
    assert str(error) == exceptions.get_version_mismatch_message("torch", "2.2", "2.1")


def test_build_questions_have_the_runtimes_answers():
    available = filter(util.extension_available, [*util.EXTENSIONS, "numpy"])
    assert list(available) == ["tensorflow", "torch"]  # MXNet is in another environment.
    assert util.gpu_available("torch") is False
    for question in ("mpi_built", "gloo_built", "nccl_built", "ddl_built", "ccl_built"):
        assert getattr(util, question)(verbose=True) == getattr(roundel, question)()
    assert util.check_installed_version("pytorch", "0.4", ImportError()) is None


def test_check_extension_looks_beside_the_package(tmp_path):
    package = str(tmp_path / "__init__.py")
    library = Path(util.get_extension_full_path(package, "native", "ops"))
    assert library == tmp_path / "native" / f"ops{util.get_ext_suffix()}"
    with pytest.raises(ImportError, match="Extension mine has not been built"):
        util.check_extension("mine", "WITH_MINE", package, "native", "ops")
    library.parent.mkdir()
    library.touch()
    util.check_extension("mine", "WITH_MINE", package, "native", "ops")


def test_env_restores_variables_after_an_error(monkeypatch):
    monkeypatch.setenv("CHANGED", "before")
    monkeypatch.setenv("KEPT", "before")
    before = dict(os.environ)
    seen = {}

    @util.env(CHANGED="during", ADDED="during", KEPT=None)
    def fail():
        seen.update(os.environ)
        raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert seen == before | {"CHANGED": "during", "ADDED": "during"}
    assert dict(os.environ) == before


def test_small_helpers():
    assert util.split_list([1, 2, 3, 4, 5], 3) == [[1, 2], [3, 4], [5]]
    assert util.split_list([1], 3) == [[1], [], []]
    assert list(filter(util.num_rank_is_power_2, range(10))) == [1, 2, 4, 8]
    assert list(map(util.is_iterable, ["", iter([]), 3, None])) == [True, True, False, False]
    choose = util.get_average_backwards_compatibility_fun(roundel)
    assert choose(op=None, average=None) == roundel.Average
    with pytest.deprecated_call():
        assert choose(None, False) == roundel.Sum


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("2.1.0", True),
        ("2.1", True),
        ("2.1.0+cpu", True),
        ("2.1.0.post3", True),
        ("2.10.0", True),
        ("2.1.1rc1", True),
        ("2.1.0a0+git1234", False),
        ("2.1.0.dev2023", False),
        ("2.0.10", False),
    ],
)
def test_versions_compare_as_numbers(version, expected):
    assert util.is_version_greater_equal_than(version, "2.1.0") is expected


@pytest.mark.parametrize("pair", [(2.1, "2.1.0"), ("2.1.0", 2), ("2.1.0", "2.1"), ("x", "2.1.0")])
def test_malformed_versions_are_refused(pair):
    with pytest.raises(ValueError, match="string such as"):
        util.is_version_greater_equal_than(*pair)


@pytest.mark.parametrize("silent", [False, True])
def test_in_thread_hides_exceptions_only_when_asked(monkeypatch, silent):
    reported = []
    monkeypatch.setattr(threading, "excepthook", lambda hook: reported.append(hook.exc_type))
    thread = in_thread(divmod, (1, 0), name="divider", silent=silent)
    thread.join(30)
    assert (thread.name, thread.daemon) == ("divider", True)
    assert reported == ([] if silent else [ZeroDivisionError])


def test_in_thread_wants_a_tuple():
    with pytest.raises(ValueError, match="must be a tuple"):
        in_thread(print, ["text"])
