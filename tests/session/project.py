"""A folder with a bench in it, and pytest run there as a user would run it."""

import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

# pytester would forget these after each run, and import them again beside classes of the first import.
import docker  # noqa: F401

import pytest_lemans.sandboxes.docker.sandbox
import pytest_lemans.session.collect
import pytest_lemans.session.embedded  # noqa: F401
from tests.support.benches import GREETING, stored_results, write_bench, write_files

BENCH = "--lemans-bench=bench"
_ARGUMENTS = ("--disable-plugin-autoload", "-p", "lemans", "-p", "xdist", "--junitxml=junit.xml")


class Project:
    def __init__(self, pytester):
        self.pytester = pytester
        self.path = pytester.path
        self.write({"pytest.ini": "[pytest]\n"})

    def write(self, files):
        write_files(self.path, files)

    def bench(self, tasks=None, **sections):
        return write_bench(self.path / "bench", tasks, **sections)

    def scripted_bench(self, tasks, *, proven=False, **sections):
        """`tasks` gives each task's script: see scripted.py. A proof and a seal would multiply a test's sandboxes."""
        self.write({"pytest.ini": f"[pytest]\nlemans_no_proof = {not proven}\n"})
        self.write({"conftest.py": Path(__file__).with_name("scripted.py").read_text()})
        sections["agent"] = {"name": "scripted", **sections.get("agent", {})}
        sections["verifier"] = {"isolation": "shared", **sections.get("verifier", {})}
        return self.bench({name: {**GREETING, "instruction.md": script} for name, script in tasks.items()}, **sections)

    def run(self, *arguments):
        result = self.pytester.runpytest_inprocess(*_ARGUMENTS, *arguments)
        result.text = "\n".join([*result.outlines, *result.errlines])
        assert "INTERNALERROR" not in result.text
        return result

    def start(self, *arguments):
        """In a process group of its own, as a shell would start it."""
        command = [sys.executable, "-m", "pytest", *_ARGUMENTS, *arguments]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, process_group=0)

    def ids(self, *arguments):
        return [line for line in self.run("--collect-only", "-q", *arguments).outlines if "::" in line]

    def tasks(self, *arguments):
        return [re.search(r"::([^[]*)", nodeid)[1] for nodeid in self.ids(*arguments)]

    def results(self):
        return stored_results(self.path / "runs")

    def outcomes(self):
        return [(result["task"], result["outcome"]["name"]) for result in self.results()]

    def summary(self):
        return json.loads((self.path / "runs/summary.json").read_text())

    def junit(self):
        """Each case's verdict and properties, by name."""
        cases = list(ElementTree.parse(self.path / "junit.xml").iter("testcase"))
        found = {
            case.attrib["name"]: {
                "verdict": "+".join(child.tag for child in case if child.tag in ("failure", "error", "skipped"))
                or "pass",
                **{entry.get("name"): entry.get("value") for entry in case.iter("property")},
            }
            for case in cases
        }
        assert len(found) == len(cases), "a case is reported twice"
        return found

    def verdicts(self):
        return {name: case["verdict"] for name, case in self.junit().items()}

    def count(self, name):
        path = self.path / f"{name}.count"
        return path.stat().st_size if path.exists() else 0


def words(result):
    """The status of each trial in the output of `-v`, with or without workers."""
    found = {}
    for line in result.outlines:
        word = re.search(r"\b(SOLVED|PARTIAL|UNSOLVED|INVALID|BROKEN|REJECTED|UNEARNED)\b", line)
        name = re.search(r"instruction\.md::(.*?\])", line)
        if word and name:
            found[name[1]] = word[1]
    return found


def assert_refused(result, message):
    assert result.ret == 4, result.text
    assert result.text.count(message) == 1, result.text
    assert "Traceback" not in result.text
