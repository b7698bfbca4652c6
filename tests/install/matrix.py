"""Installs Roundel on every supported Python, and tests it with the oldest libraries it allows.

It downloads several gigabytes, so it is run by `make test-installs` and not by `make test`.
uv finds each Python on this machine, or downloads it.
"""

import os
import re
import shutil
import subprocess
import sys

import pytest
import tomllib
from building import CHECKOUT, COMMAND_SECONDS, assert_works, run

PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
PYTHONS = re.findall(r"Python :: (3\.\d+)", " ".join(PROJECT["project"]["classifiers"]))
OLDEST_PYTHON = PYTHONS[0]
UV = (sys.executable, "-m", "uv", "--quiet")
TEST_TOOLS = [
    "ml_dtypes",
    "psutil",
    "pytest",
    "pytest-timeout",
    "scikit-learn",
    "setuptools<70",  # The oldest PyTorch's compiler imports what later ones have dropped.
    "tqdm",
]
# These tests need a later PyTorch: for its NCCL, a scaler or fused step on the CPU, or a default.
NEWER_TORCH = (
    "process_group or gpu or stand_in or scaler or fused or edits_before or edits_its_gradients "
    "or unscale_after or overflow_while or (elementwise and (SGD or lambda)) "
    "or steps_own_arguments or laid_out_like or input_type3 or shrinks_grows"
)
# The extras that are installed together at their lower bounds, and the suites that then run.
# MXNet and TensorFlow are at theirs in `make test`.
SUITES = {
    "torch": ["tests/pytorch", "tests/elastic/test_torch_elastic.py", "-k", f"not ({NEWER_TORCH})"],
    "jax": [
        "tests/with_jax",
        "--ignore=tests/with_jax/test_mixed_frameworks.py",
        # This release cannot hand over float8 through DLPack.
        "-k",
        "not adapter_for_gpus",
    ],
    "keras,jax": ["tests/with_keras", "-k", "jax"],
    "mpi": ["tests/hosts/test_mpi_in_a_process.py"],
    "ray,torch": ["tests/with_ray"],
    "spark,torch": ["tests/with_spark", "--ignore=tests/with_spark/test_estimator_keras.py"],
}

pytestmark = pytest.mark.timeout(2 * COMMAND_SECONDS)


def at_lower_bounds(requirements):
    assert all(re.search("[<>]", requirement) for requirement in requirements), requirements
    return [requirement.replace(">=", "==") for requirement in requirements]


def new_environment(folder, python):
    run(*UV, "venv", "--seed", "--python", python, folder)
    return folder / "bin" / "python"


@pytest.fixture
def environment(tmp_path):
    yield tmp_path / "venv"
    shutil.rmtree(tmp_path / "venv")


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(*UV, "build", "--sdist", "--out-dir", folder, CHECKOUT)
    (built,) = folder.glob("*.tar.gz")
    return built


@pytest.fixture(scope="module")
def oldest_wheel(sdist, tmp_path_factory):
    """For the oldest Python, and built by the oldest tools."""
    folder = tmp_path_factory.mktemp("wheel")
    python = new_environment(folder / "venv", OLDEST_PYTHON)
    tools = [*at_lower_bounds(PROJECT["build-system"]["requires"]), "cmake==3.26.*", "ninja"]
    run(*UV, "pip", "install", "--python", python, *tools)
    run(python, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", "-w", folder, sdist)
    (built,) = folder.glob("*.whl")
    return built


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("version", PYTHONS)
def test_it_installs_from_the_source_distribution(version, installer, sdist, environment):
    python = new_environment(environment, version)
    if installer == "pip":
        run(python, "-m", "pip", "install", sdist)
    else:
        run(*UV, "pip", "install", "--python", python, sdist)
    assert_works(environment)


def test_it_installs_from_a_git_url(environment):
    python = new_environment(environment, PYTHONS[-1])
    run(python, "-m", "pip", "install", f"git+{CHECKOUT.as_uri()}")
    assert_works(environment)


def test_the_manuals_project_for_uv_gets_roundel_for_horovod(environment):
    (project,) = re.findall(
        r"```toml\n(.*?)```", (CHECKOUT / "docs/installing.md").read_text(), re.S
    )
    run("git", "clone", CHECKOUT, environment.with_name("roundel"))
    (folder := environment.with_name("training")).mkdir()
    (folder / "pyproject.toml").write_text(project)
    variables = os.environ | {"UV_PROJECT_ENVIRONMENT": str(environment)}
    run(*UV, "sync", "--python", PYTHONS[-1], cwd=folder, env=variables)
    assert_works(environment)


def test_one_wheel_serves_python_from_3_12_on(sdist, environment, tmp_path):
    run(*UV, "build", "--wheel", "--python", "3.12", "--out-dir", tmp_path, sdist)
    (wheel,) = tmp_path.glob("*-cp312-abi3-*.whl")
    run(new_environment(environment, PYTHONS[-1]), "-m", "pip", "install", wheel)
    assert_works(environment)


def test_it_works_with_its_oldest_requirements(oldest_wheel, environment):
    python = new_environment(environment, OLDEST_PYTHON)
    oldest = at_lower_bounds(PROJECT["project"]["dependencies"])
    run(*UV, "pip", "install", "--python", python, oldest_wheel, *oldest, *TEST_TOOLS)
    assert_works(environment)
    suites = ("tests/launch", "tests/collectives/test_allreduce.py", "--one-host")
    run(python, "-m", "pytest", "-q", *suites, "-k", "launch or shm", cwd=CHECKOUT)


@pytest.mark.parametrize("extras", SUITES)
def test_it_works_with_the_oldest_release_of(extras, oldest_wheel, environment):
    python = new_environment(environment, OLDEST_PYTHON)
    bounds = PROJECT["project"]["optional-dependencies"]
    oldest = [pin for extra in extras.split(",") for pin in at_lower_bounds(bounds[extra])]
    oldest += ["ray[train]"] if "ray" in extras else []
    # These releases were built before NumPy 2, and do not say so.
    run(*UV, "pip", "install", "--python", python, oldest_wheel, *oldest, "numpy<2", *TEST_TOOLS)
    suite = (python, "-m", "pytest", "-q", "--tb=short", *SUITES[extras])
    isolated = (CHECKOUT / "tests/loopback-only.sh", *suite)
    assert subprocess.run(isolated, cwd=CHECKOUT, timeout=COMMAND_SECONDS).returncode == 0
