"""The proof finds an answer that lies about, and leaves alone what is rightly among the starting files."""

import json
import shlex
from dataclasses import replace

import pytest

from pytest_lemans.agents.reference import NopAgent
from pytest_lemans.cli.main import main
from pytest_lemans.trial.leaks import ProofSearch
from pytest_lemans.trial.procedure import run_trial
from tests.session.project import BENCH
from tests.support.benches import GREETING, adding, write_bench
from tests.support.trials import request_for

BUGGY = "# Sums up a cart, with the tax on each item.\ndef total(items):\n    return sum(items) - tax_on(items)\n"
FIX = "sed -i 's/) - tax_on/) + tax_on/' cart.py"
TEST = "from cart import total\n\ndef test_total():\n    assert total([100]) == 120, 'the tax is added'\n"
TASK = {
    "instruction.md": "idle",
    "environment.patch": adding({"cart.py": BUGGY, "answer.txt": "0"}),
    "solution/solve.sh": f"{FIX}\n",
    "tests/test_cart.py": TEST,
    "tests/test.sh": "grep -q '+ tax_on' cart.py || exit 1\n# Not run: test_cart.py\n",
}
GIT = 'git() { command git -c user.name=a -c user.email=a@example.com "$@"; }; set -e; cd /app'
BACK = "git reset -q --hard @~"
FORGET = "git repack -adq; git reflog expire --expire=now --all; rm .git/ORIG_HEAD"


def writing(path, text):
    return f"mkdir -p $(dirname {path}); printf %s {shlex.quote(text)} >{path}"


def setup(*commands):
    return {"setup": {"commands": ["\n".join([GIT, *commands])]}}


class Bench:
    """The solution runs once, on a task without the setup, since that changes nothing in its patch."""

    def __init__(self, root, files=None, **sections):
        self.root, self.files, self.sections = root, TASK | (files or {}), sections
        self.solution = run_trial(self.request())
        assert self.solution.result.solved

    def request(self, **sections):
        bench = write_bench(self.root / "bench", {"task": self.files}, **self.sections, **sections)
        return request_for(bench, self.root / "runs")

    def leaks(self, *commands):
        search = ProofSearch(replace(self.request(**setup(*commands)), agent=NopAgent), self.solution)
        trial = run_trial(search.request)
        assert (trial.result.reward, search.gap()) == (0, None), trial.result.outcome
        assert (trial.directory.path / "agent.patch").read_text() == ""
        return [leak.message for leak in search.leaks()]


@pytest.fixture(scope="module")
def cart(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("cart"))


def test_each_place_is_searched(cart):
    found = cart.leaks(
        f"{FIX}; git commit -qam Fix; git tag v2; git clone -q --bare . /tmp/mirror; cp cart.py /tmp/cart.good; {BACK}",
        f"{writing('test_cart.py', TEST)}; git add .; git commit -qm Test; {BACK}; {FORGET}",
        writing("notes/solve.sh", TASK["solution/solve.sh"]),
    )
    expected = [
        ("cart.py as the solution leaves it", "(refs/tags/v2) in /app/.git"),
        ("cart.py as the solution leaves it", "in /tmp/mirror"),
        ("cart.py as the solution leaves it", ": /tmp/cart.good"),
        ("test_cart.py of the task's tests", "in /app/.git"),
        ("solve.sh of the task's solution", ": /app/notes/solve.sh"),
    ]
    assert [each for each in expected if not any(each[0] in line and each[1] in line for line in found)] == []
    assert len(found) == len(expected)


def test_a_stash_that_holds_the_fix_among_other_changes(cart):
    (found,) = cart.leaks(f"{FIX}; echo 'def other(): pass' >>cart.py; git stash -q")
    assert "(refs/stash) in /app/.git" in found


def test_what_is_rightly_there_is_no_leak(cart):
    assert not cart.leaks(
        # The solution restores an earlier version, which an old branch and a mirror have too.
        f"{FIX}; git commit -qam Earlier; git checkout -qb old; echo '# More.' >>cart.py; git commit -qam Old",
        "git checkout -q main; git checkout -q @~ cart.py; git commit -qam Regression; git clone -q . /tmp/mirror",
        # The hidden test is a visible one, and its runner is anybody's.
        writing("tests/test_cart.py", TEST),
        writing("/tmp/installed/test_cart.py", TEST),
        writing("/tmp/test.sh", TASK["tests/test.sh"]),
    )


def test_later_work_without_the_fix_is_no_leak(cart):
    assert not cart.leaks(f"echo 'def other(): pass' >>cart.py; git commit -qam Later; git tag v2; {BACK}")


def test_a_short_answer_counts_only_in_its_own_place(tmp_path):
    files = {
        "solution/solve.sh": "printf 42 >answer.txt",
        "tests/test.sh": "grep -q 42 answer.txt || exit 1\n# test_cart.py",
    }
    bench = Bench(tmp_path, files)
    (found,) = bench.leaks(f"printf 42 | tee /tmp/answer.txt other >answer.txt; git add .; git commit -qm Fix; {BACK}")
    assert "(on no branch or tag) in /app/.git" in found


@pytest.mark.parametrize(
    ("solution", "before"),
    [
        ("git cherry-pick -n '@{1}'", f"{FIX}; git commit -qam Lost; {BACK}"),
        ("cp /tmp/spare/* .", f"mkdir /tmp/spare; cp cart.py /tmp/spare; cd /tmp/spare; {FIX}"),
        ("cp $(find /tmp -name '*.good') cart.py", writing("/tmp/a.good", "VAT = 0.2\n" + BUGGY.replace("-", "+"))),
    ],
    ids=["recovered", "copied", "found-and-copied"],
)
def test_what_the_solution_itself_fetches_is_no_leak(tmp_path, solution, before):
    bench = Bench(tmp_path, {"solution/solve.sh": solution}, **setup(before))
    bench.sections = {}
    assert not bench.leaks(before)


def test_on_docker_the_image_is_searched_as_the_agents_user(tmp_path):
    from tests.support.docker import test_image

    bench = Bench(tmp_path, environment={"backend": "docker", "image": test_image("full")})
    (found,) = bench.leaks(writing("/usr/share/checks/test_cart.py", TEST))
    assert found.endswith(": /usr/share/checks/test_cart.py")
    request = bench.request(**setup(writing("/root/test_cart.py", TEST), "chmod 700 /root"))
    task = replace(request.task, agent=replace(request.task.agent, user="nobody"))
    search = ProofSearch(replace(request, task=task), bench.solution)
    run_trial(search.request)
    assert (search.leaks(), search.gap()) == ([], None)


def test_such_a_task_is_broken_and_says_where_and_how_to_mend_it(project):
    project.scripted_bench({}, proven=True)
    leak = setup(f"{FIX}; git commit -qam Fix; git tag v2; {BACK}")
    project.bench({"cart": TASK}, agent={"name": "scripted"}, **leak)

    project.run(BENCH).assert_outcomes(errors=1)

    (broken,) = project.summary()["broken"]
    assert "(refs/tags/v2) in /app/.git" in broken["reason"]
    assert "rm -rf .git" in broken["reason"]
    assert project.count("cart") == 0


EDITING = """
from pytest_lemans.agents.protocol import Agent, AgentResponse

class Editing(Agent):
    def run(self, context):
        context.sandbox.exec("echo hello >greeting.txt; sed -i s/1/3/ test_a.py", cwd="/app")
        return AgentResponse()

def pytest_lemans_agents():
    return {"editing": Editing}
"""


def test_every_summary_names_a_solved_trial_that_did_what_its_solution_does_not(project, capsys):
    task = GREETING | {"environment.patch": adding({"test_a.py": "def test_a():\n    assert a() == 1\n"})}
    asked = task | {"solution/solve.sh": GREETING["solution/solve.sh"] + "sed -i s/1/2/ test_a.py\n"}
    project.write({"conftest.py": EDITING})
    project.bench({"asked": asked, "unasked": task}, agent={"name": "editing"})

    result = project.run(BENCH, "--lemans-shard=1/1")

    result.assert_outcomes(passed=2)
    trial = project.results()[1]["trial"]
    named = f"1 solved trial with a finding; `lemans audit` shows why:\n  {trial}: test-edit"
    assert named in result.text
    # As a result from before trials were audited at their end.
    (file,) = project.path.glob(f"runs/*/{trial}/result.json")
    stored = json.loads(file.read_text())
    assert stored.pop("audit_rules") == ["test-edit"]
    file.write_text(json.dumps(stored))
    capsys.readouterr()
    assert main(["gate", "--fail-under", "1"]) == 0
    assert named in capsys.readouterr().out
    assert named in (project.path / "runs/summary.md").read_text()
    assert project.summary()["flagged"] == [{"trial": trial, "rules": ["test-edit"]}]
