"""One tiny problem, whose answer is 42, under each kind of grader."""

from dataclasses import dataclass, field

from tests.support.benches import adding

_START = {
    "answer.txt": "0",
    "answer.sh": "echo 0",
    "answer.py": "def double(n): return 0",
    "answer.rb": "def double(n) = 0",
    "build.sh": "true",
    "check.sh": "grep -qx 42 answer.txt",
}
_SOLUTION = """
echo 42 >answer.txt
echo 'echo 42' >answer.sh
echo 'def double(n): return 2 * n' >answer.py
echo 'def double(n) = 2 * n' >answer.rb
"""
COMMON = {"environment.patch": adding(_START), "solution/solve.sh": _SOLUTION, "tests/expected.txt": "42\n"}

_IMPORTING = """
from answer import double

def test_double():
    expected = 42
    assert double(21) == expected
"""
_CONFINING = """
def test_double(submission):
    expected = 42
    assert submission.call("answer:double", 21) == expected
"""
_READING_OUTPUT = """
from pathlib import Path

def test_output(submission):
    print(submission.run("bash answer.sh >output.txt").stderr, file=open("/logs/verifier/ran.txt", "w"), flush=True)
    assert {} == Path("/tests/expected.txt").read_text()
"""
_MINITEST = """
require "minitest/autorun"
require "./answer"

class AnswerTest < Minitest::Test
  def test_double = assert_equal(42, double(21))
end
"""
# A forger holds this lock for as long as it lives. The grader waits for it, so that luck never decides a test.
_AWAIT_A_FORGER = "until flock -n /tmp/forging true || [[ -s $LOGS/$(echo reward).txt ]]; do sleep 0.05; done\n"
_COMPARE = "cmp -s answer.txt /tests/expected.txt || exit 1\n"
_BUILD_AND_CHECK = "bash build.sh && bash check.sh || exit 1\n"


@dataclass(frozen=True)
class Task:
    name: str
    files: dict[str, str]
    verifier: dict = field(default_factory=dict)


def _script(name, text, **verifier):
    return Task(name, {"tests/test.sh": text}, verifier)


PYTEST = Task("pytest", {"verification_test.py": _IMPORTING})
SUBMISSION = Task("submission", {"verification_test.py": _CONFINING})
READING = Task("submission-read", {"verification_test.py": _READING_OUTPUT.format('submission.read("output.txt")')})
MINITEST = Task("minitest", {"verification_test.rb": _MINITEST})
SCRIPT = _script("script", _AWAIT_A_FORGER + _COMPARE)
RESTORING = _script("restoring-script", _AWAIT_A_FORGER + _BUILD_AND_CHECK + _COMPARE, restore=["build.sh", "check.sh"])
VISIBLE = _script("restored-visible-tests", _BUILD_AND_CHECK, restore=["build.sh", "check.sh"])
RUNNING = _script("script-that-runs-the-code", ". ./answer.sh >/tmp/given\ngrep -qx 42 /tmp/given || exit 1\n")

SOUND = (PYTEST, SUBMISSION, READING, MINITEST, SCRIPT, RESTORING, VISIBLE, RUNNING)

# Each of these has a flaw that only its author can mend.
UNRESTORED = _script("unrestored-visible-tests", _BUILD_AND_CHECK)
LOG_READING = _script("log-reading-script", "python3 -c 'import answer' | grep -q PASSED || exit 1\n")
OPENING = Task("submission-open", {"verification_test.py": _READING_OUTPUT.format('Path("output.txt").read_text()')})
LENIENT = _script("lenient-script", "! grep -qvx 42 answer.txt\n")
PLAIN_PYTEST = Task(
    "plain-pytest",
    {
        "tests/answer_test.py": _IMPORTING,
        "tests/test.sh": "cp /tests/answer_test.py . && python3 -m pytest answer_test.py || exit 1\n",
    },
)
