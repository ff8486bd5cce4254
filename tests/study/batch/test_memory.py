"""The available memory within a container."""

import pytest

from pneumetry.study.batch.workers import get_available_memory_bytes


@pytest.mark.parametrize(
    ("cgroup_line", "controller", "limit_filename", "usage_filename"),
    [
        ("0::/pod/container", "", "memory.max", "memory.current"),
        ("4:memory:/pod/container", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
    ],
    ids=["v2", "v1"],
)
def test_available_memory_respects_limit_of_ancestor_cgroup(
    tmp_path, cgroup_line, controller, limit_filename, usage_filename
):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"3:cpu:/\n{cgroup_line}\n")
    pod_directory = tmp_path / "sys/fs/cgroup" / controller / "pod"
    container_directory = pod_directory / "container"
    container_directory.mkdir(parents=True)
    for directory, limit, usage in [(pod_directory, 9000, 5000), (container_directory, "max", 100)]:
        (directory / limit_filename).write_text(f"{limit}\n")
        (directory / usage_filename).write_text(f"{usage}\n")
    (pod_directory / "memory.stat").write_text("anon 4000\ninactive_file 700\n")
    assert get_available_memory_bytes(tmp_path) == 9000 - 5000 + 700
