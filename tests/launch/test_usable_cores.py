import pytest

from roundel.runtime.cores import usable_cores

V1 = "3:cpuset:/\n1:cpu,cpuacct:/job/step", "- cgroup cgroup rw,cpu,cpuacct"
V2 = "0::/job/step", "shared:4 - cgroup2 cgroup2 rw"


@pytest.mark.parametrize(
    ("version", "root", "files", "expected"),
    [
        (V2, "/", {}, 8),
        (V2, "/", {"job/step/cpu.max": "max 100000"}, 8),
        (V2, "/", {"job/step/cpu.max": "250000 100000"}, 2),
        (V2, "/", {"job/step/cpu.max": "50000 100000"}, 1),
        (V2, "/", {"job/step/cpu.max": "6400000 100000"}, 8),
        (V2, "/", {"job/step/cpu.max": "600000 100000", "job/cpu.max": "300000 100000"}, 3),
        (V1, "/", {"job/cpu.cfs_quota_us": "-1", "job/cpu.cfs_period_us": "100000"}, 8),
        (V1, "/", {"job/cpu.cfs_quota_us": "400000", "job/cpu.cfs_period_us": "100000"}, 4),
        (V1, "/job/step", {"cpu.cfs_quota_us": "100000", "cpu.cfs_period_us": "50000"}, 2),
    ],
)
def test_quotas_cap_the_cores(tmp_path, version, root, files, expected):
    membership, source = version
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "mountinfo").write_text(
        f"1 0 8:1 / / rw - ext4 /dev/root rw\n2 1 0:33 {root} {tmp_path}/top rw {source}\n"
    )
    (tmp_path / "top/job/step").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / "top" / name).write_text(text)
    assert usable_cores(range(8), proc=tmp_path) == expected


def test_a_system_without_cgroups(tmp_path):
    assert usable_cores(range(3), proc=tmp_path) == 3
