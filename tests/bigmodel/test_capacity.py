import subprocess
import sys

import psutil
import pytest

from nbaccel._runtime.capacity import available_memory, cgroup_headroom


def headroom(tmp_path, membership, mount, files):
    """The headroom of a process, on a copy of the files that Linux would show it."""
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "mountinfo").write_text(f"1 0 0:1 / / rw - ext4 /dev/a rw\n{mount}\n")
    for name, content in files.items():
        (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fs" / name).write_text(f"{content}\n")
    return list(cgroup_headroom(tmp_path))


def test_v2_counts_limits_above_the_process_and_takes_page_cache_as_free(tmp_path):
    files = {
        "pod/app/memory.max": "max",
        "pod/app/memory.high": "max",
        "pod/memory.max": 1000,
        "pod/memory.high": 900,
        "pod/memory.current": 700,
        "pod/memory.stat": "anon 400\ninactive_file 200\nactive_file 100",
    }
    mount = f"2 1 0:2 / {tmp_path}/fs rw shared:4 - cgroup2 cgroup2 rw"
    assert headroom(tmp_path, "0::/pod/app\n", mount, files) == [500]


def test_v1_in_a_container_that_sees_its_cgroup_under_the_hosts_name(tmp_path):
    files = {
        "memory.limit_in_bytes": 1000,
        "memory.usage_in_bytes": 700,
        "memory.stat": "inactive_file 1\ntotal_inactive_file 50",
    }
    mount = f"2 1 0:2 /docker/abc {tmp_path}/fs ro - cgroup cgroup rw,memory"
    assert headroom(tmp_path, "5:cpu:/x\n4:memory:/docker/abc\n0::/\n", mount, files) == [350]


def test_a_system_without_cgroups_has_no_such_limit(tmp_path):
    assert list(cgroup_headroom(tmp_path)) == []
    assert 0 < available_memory() <= psutil.virtual_memory().total


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces it")
def test_ulimit_lowers_it():
    code = (
        "import resource; from nbaccel._runtime.capacity import available_memory;"
        "resource.setrlimit(resource.RLIMIT_DATA, (200_000_000, -1)); print(available_memory())"
    )
    assert 100_000_000 < int(subprocess.check_output([sys.executable, "-c", code])) < 200_000_000
