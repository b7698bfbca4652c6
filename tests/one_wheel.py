"""Builds one wheel, and tests it with several releases of TensorFlow and PyTorch.

    python tests/one_wheel.py ["REQUIREMENTS OF ONE ENVIRONMENT" ...]

It installs several gigabytes in a temporary folder, so it is not part of `make test`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
ENVIRONMENTS = ["torch==2.13.0 tensorflow-cpu==2.15.*", "torch==2.14.1 tensorflow-cpu jax"]
SUITES = [
    "tests/pytorch/test_tensor_collectives.py",
    "tests/pytorch/test_training.py",
    "tests/with_tensorflow",
]
REPORT = """
import roundel._core, tensorflow, torch
print("TensorFlow", tensorflow.__version__, "and torch", torch.__version__, "on", roundel._core)
"""


def run(*command):
    subprocess.run(command, check=True, cwd=CHECKOUT, timeout=3600)


def main():
    with tempfile.TemporaryDirectory(prefix="roundel-") as scratch:
        build = ("--no-deps", f"--wheel-dir={scratch}", f"--config-settings=build-dir={scratch}/b")
        run(sys.executable, "-m", "pip", "wheel", "--quiet", *build, ".")
        (wheel,) = Path(scratch).glob("*.whl")
        for requirements in sys.argv[1:] or ENVIRONMENTS:
            python = f"{scratch}/venv/bin/python"
            run(sys.executable, "-m", "venv", "--clear", f"{scratch}/venv")
            tools = ("psutil", "pytest", "pytest-timeout")
            run(python, "-m", "pip", "install", "--quiet", *requirements.split(), wheel, *tools)
            run(python, "-c", REPORT)
            run(python, "-m", "pytest", "--quiet", *SUITES)


if __name__ == "__main__":
    main()
