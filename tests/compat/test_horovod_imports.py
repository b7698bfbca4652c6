"""What importing the packages loads, prints and reports, each in a new interpreter."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import horovod
import roundel

FRAMEWORKS = {"jax", "keras", "mpi4py", "mxnet", "pyspark", "ray", "tensorflow", "torch"}


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


def modules_after(source):
    done = run(sys.executable, "-c", f"{source}\nimport sys; print(*sys.modules)")
    assert (done.returncode, done.stderr) == (0, "")
    return set(done.stdout.split())


@pytest.mark.parametrize(
    "source",
    [
        "import roundel",
        "import horovod",
        "import horovod.runner.launch",
        "import horovod.common; assert horovod.common.util.extension_available('torch')",
    ],
)
def test_no_framework_is_loaded(source):
    assert not modules_after(source) & FRAMEWORKS


def test_roundel_does_not_import_horovod():
    assert "horovod" not in modules_after("import roundel.cli, roundel.torch")


def test_version_is_what_horovodrun_prints():
    horovodrun = Path(sysconfig.get_path("scripts"), "horovodrun")
    assert run(horovodrun, "-v").stdout.strip() == horovod.__version__
    assert horovod.__version__ == f"0.28.1+roundel.{roundel.__version__}"


def test_launch_module_is_horovodrun():
    launch = (sys.executable, "-m", "horovod.runner.launch", "-np", "2", sys.executable, "-c")
    done = run(
        *launch,
        "from horovod.runner.common.util.env import get_env_rank_and_size as get; print(get())",
    )
    assert done.returncode == 0, done.stderr
    assert "(0, 2)" in done.stdout
    assert "(1, 2)" in done.stdout
    assert run(*launch, "raise SystemExit(7)").returncode == 7


@pytest.mark.parametrize("package", ["roundel", "horovod"])
@pytest.mark.parametrize(
    "record", ["horovod-0.28.1.dist-info", "horovod-0.19.5-py3.7.egg-info", "horovod.egg-info"]
)
def test_a_real_horovod_beside_us_is_reported_once(tmp_path, package, record):
    (tmp_path / record).mkdir()
    done = run(sys.executable, "-c", f"import {package}", cwd=tmp_path)
    assert done.returncode == 0
    assert done.stderr.count("The real Horovod is installed too") == 1
    assert record in done.stderr
    assert "pip uninstall horovod" in done.stderr


def test_a_package_with_a_similar_name_is_not_reported(tmp_path):
    (tmp_path / "horovod_utils-1.0.dist-info").mkdir()
    (tmp_path / "horovod-0.28.1.tar.gz").touch()
    done = run(sys.executable, "-c", "import horovod", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
