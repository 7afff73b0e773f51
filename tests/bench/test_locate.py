import subprocess
import sys

from pytest_lemans.bench.locate import bench_file, find_bench, is_task_directory
from tests.support.benches import write_files


def test_bench_yaml_wins(tmp_path):
    assert bench_file(tmp_path) is None
    write_files(tmp_path, {"bench.yml": ""})
    assert bench_file(tmp_path) == tmp_path / "bench.yml"
    write_files(tmp_path, {"bench.yaml": ""})
    assert bench_file(tmp_path) == tmp_path / "bench.yaml"


def test_a_path_leads_to_its_bench_past_a_tasks_own_file(tmp_path):
    write_files(tmp_path, {"b/bench.yml": "", "b/tasks/t/bench.yml": "", "b/tasks/t/instruction.md": ""})
    for path in ("b", "b/bench.yml", "b/tasks", "b/tasks/t", "b/tasks/t/instruction.md"):
        assert find_bench(tmp_path / path) == tmp_path / "b"
    assert find_bench(tmp_path) is None


def test_what_counts_as_a_task(tmp_path):
    tasks = ["b/cases/named/instruction.md", "b/tasks/broken/conftest.py", "outside/verification_test.py"]
    others = ["b/bench.yml", "project/instruction.md", "project/tasks/app/test_it.py"]
    write_files(tmp_path, dict.fromkeys([*tasks, *others, "outside/instruction.md"], ""))
    assert [name for name in tasks + others if is_task_directory((tmp_path / name).parent)] == tasks


def test_it_imports_nothing_heavy():
    code = "import sys, pytest_lemans.bench.locate; print({'yaml', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
