"""The hardware and system that a run was measured on."""

import platform
import re
from pathlib import Path

import psutil

from benchmarks.entrants import core_count

VECTOR_EXTENSIONS = {"avx512f": "AVX-512", "avx2": "AVX2", "asimd": "NEON"}


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)$", cpuinfo, re.MULTILINE)
    widest = [name for flag, name in VECTOR_EXTENSIONS.items() if flag in cpuinfo.split()][:1]
    return ", ".join(
        [
            model[1] if model else platform.machine(),
            *widest,
            f"{core_count()} cores",
            f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
            f"{platform.system()} {platform.release()}",
        ]
    )
