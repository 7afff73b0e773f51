import json
import shutil
from dataclasses import replace
from difflib import unified_diff

import pytest

from pytest_lemans.authoring.fairness.rules import Case, flaws, interface
from pytest_lemans.authoring.lint import static_findings
from pytest_lemans.authoring.new import _NOTE, instruction_text
from pytest_lemans.bench.load import load_bench
from pytest_lemans.cli.main import main
from pytest_lemans.sandboxes import builtin_backends
from tests.support.benches import adding, write_bench, write_files
from tests.support.stored import store

CART = "def total(prices):\n    return sum(prices)\n"
TESTS = "import cart\n\n\ndef test_total():\n    assert cart.total([1]) == 1\n"
START = {"cart.py": CART, "test_cart.py": TESTS}
REFUSING = CART.replace(
    "    return", '    if not prices:\n        raise ValueError(f"no prices in {prices}")\n    return'
)
SPLITTING = CART + "\n\ndef split_bill(prices, *, guests=2):\n    return [total(prices) / guests] * guests\n"


def diff(before, after):
    return "".join(
        line
        for path, text in after.items()
        for line in unified_diff(before.get(path, "").splitlines(True), text.splitlines(True), f"a/{path}", f"b/{path}")
    )


def case(instruction, solved, tests, start=START):
    return Case(instruction, diff(start, tests), diff(start, solved), start)


def with_test(body):
    return {"test_cart.py": f"{TESTS}\n\ndef test_new():\n    {body}\n"}


def named(case):
    return [flaw.message.split("`")[1] for flaw in flaws(case) if flaw.rule == "unstated-requirement"]


@pytest.mark.parametrize(
    ("instruction", "code", "test", "expected"),
    [
        ("Share a bill.", SPLITTING, "assert cart.split_bill([3], guests=3)", ["split_bill", "guests"]),
        ("Add `split_bill(prices, guests)`.", SPLITTING, "assert cart.split_bill([3], guests=3)", []),
        ("Share a bill.", SPLITTING, 'mock.patch("cart.split_bill")', ["split_bill"]),
        ("Share a bill.", SPLITTING, "split_bill = guests = 2; assert split_bill == guests  # cart.split_bill", []),
        ("Refuse an empty cart.", REFUSING, 'assert error([]) == "no prices in []"', ["no prices in"]),
        ('Say "No prices\nin LIST".', REFUSING, 'assert error([]) == "no prices in []"', []),
        ("Refuse an empty cart.", REFUSING, 'assert error([]), "no prices in it"', []),
        ("Refuse an empty cart.", REFUSING, 'assert cart.total(["made up input"]) == "a result of it"', []),
        ("Add tax.", CART + "# 1.175\n_x = 1.175\n", "assert cart.total([1]) == 1.175", ["1.175"]),
    ],
)
def test_what_the_tests_demand(instruction, code, test, expected):
    assert named(case(instruction, {"cart.py": code}, with_test(test))) == expected


def test_only_deciding_tests_demand():
    unfair = case("Share a bill.", {"cart.py": SPLITTING}, with_test("cart.split_bill([])"))
    assert named(replace(unfair, deciding=["test_cart.py::test_total"])) == []
    for spelling in ("test_cart.py::test_new[1]", "in no known form"):
        assert named(replace(unfair, deciding=[spelling])) == ["split_bill"]


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [("Be faster.", ["1 dozen"]), ("Count in dozens.", []), ("```\nIt knows a dozen.\n```", ["1 dozen"])],
)
def test_an_old_test_that_expects_new_words(instruction, expected):
    start = {"cart.py": 'UNITS = ["dozen"]\n', "test_cart.py": 'ROWS = [\n    (12, "12"),\n]\n'}
    tests = {"test_cart.py": 'ROWS = [\n    (12, "1 dozen"),\n    (24, "2 dozen"),\n]\n'}
    assert named(case(instruction, {"cart.py": 'UNITS = ["dozen"]\nON = 1\n'}, tests, start)) == expected


@pytest.mark.parametrize(
    ("instruction", "tells"),
    [
        ("It crashes on text. Fix this by first converting each price to a `float`.", True),
        ("Use a while loop instead of recursion.", True),
        ("The fix is to call float() on each.", True),
        ("Fix this by returning a `float`.", False),
        ("It should give a `float` instead of crashing.", False),
        ("Use commas instead of dots.", False),
    ],
)
def test_prose_that_tells_how(instruction, tells):
    code = "def total(prices):\n    while prices:\n        yield float(prices.pop())\n"
    found = flaws(case(instruction, {"cart.py": code}, with_test("pass")))
    assert [flaw.rule for flaw in found] == ["solution-in-instruction"] * tells


BODY = "secret = mix(prices, guests) * 2"
PYTHON = f'''class Bill:
    def __init__(self, tip=0):
        self.tip = tip

    def split(
        self,
        guests=max(2, len("a pair of them")),
    ):
        """Shares it evenly.

        {BODY}
        """
        {BODY}

    def unused(self):
        pass
'''
RUBY = f"class Bill\n  attr_reader :tip\n  # Shares it evenly.\n  def split(guests: 2)\n    {BODY}\n  end\nend\n"
SCRIPT = (
    f"export class Bill {{\n  tip = 0;\n  /** Shares it evenly. */\n  split(guests: number): number {{ {BODY} }}\n}}\n"
)
GO = "type Bill struct {\n\ttip int\n}\n\n// Shares it evenly.\n"
GO += f"func (b *Bill) split(\n\tguests int,\n) int {{\n\t{BODY}\n}}\n"
RUST = (
    "pub struct Bill {\n    pub tip: u32,\n}\nimpl Bill {\n    /// Shares it evenly.\n    #[inline]\n"
    f"    pub fn split(&self, guests: u32) -> u32 {{\n        {BODY}\n    }}\n}}\n"
)


@pytest.mark.parametrize(
    ("suffix", "code", "index", "told"),
    [
        ("py", PYTHON, {"shop/__init__.py": "from .bill import *\n"}, ["from `shop`", "def __init__(self, tip=0):"]),
        ("rb", RUBY, {}, ["def split(guests: 2)", "attr_reader :tip"]),
        ("ts", SCRIPT, {"shop/index.ts": "export { Bill } from './bill'\n"}, ["`shop/index.ts`", "number): number\n"]),
        ("go", GO, {}, ["guests int,\n) int\n", "tip int"]),
        ("rs", RUST, {"shop/lib.rs": "pub use bill::Bill;\n"}, ["`shop/lib.rs`", "guests: u32) -> u32\n", "tip: u32"]),
    ],
)
def test_the_interface_makes_a_task_fair_and_gives_nothing_away(suffix, code, index, told):
    solved = {f"shop/bill.{suffix}": code}
    bare = case("Share a bill.", solved, {f"a_test.{suffix}": "check(Bill().split(3), Bill().tip)\n"}, index)
    text = interface(bare, solved)
    assert {"split", "tip"} <= set(named(bare))
    for words in (f"In `shop/bill.{suffix}`, in `Bill`", "Shares it evenly.", *told):
        assert words in text
    assert "secret" not in text
    assert "unused" not in text
    assert flaws(replace(bare, instruction=text)) == []


@pytest.mark.parametrize(
    ("new", "is_told"), [('    """Never below 0."""\n    return', True), ("    return 0 +", False)]
)
def test_an_old_function_is_told_of_when_its_docstring_changes(new, is_told):
    solved = {"cart.py": CART.replace("    return", new)}
    assert bool(interface(case("", solved, with_test("cart.total([-1])")), solved)) == is_told


def test_only_the_new_paragraphs_of_a_docstring_are_told():
    old = CART.replace("    return", '    """Adds them up.\n\n    Taxes aside."""\n    return')
    solved = {"cart.py": old.replace("Taxes aside.", "Taxes aside.\n\n    Never below 0.")}
    told = interface(replace(case("", solved, with_test("cart.total([-1])")), starting={"cart.py": old}), solved)
    assert ("Never below 0." in told, "Taxes" in told) == (True, False)


def checked(root, files, **sections):
    task = {"environment.patch": adding(START), "solution.patch": diff(START, {"cart.py": SPLITTING})}
    task["verification_test.py"] = with_test("cart.split_bill([1])")["test_cart.py"]
    bench = load_bench(write_bench(root, {"cart": task | files}, **sections))
    return [(each.rule, each.severity) for each in static_findings(bench, bench.tasks, builtin_backends())]


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("Share a bill.", [("unstated-requirement", "fault")]),
        ("---\nsetup: [./generate]\n---\nShare a bill.", [("unstated-requirement", "warning")]),
        ("Add split_bill.", []),
        *(
            (instruction_text(_NOTE, {"description": "Add split_bill"}, text).decode(), [("unedited-instruction", how)])
            for text, how in (
                ("Make this change to the project in /app:\n\nAdd split_bill", "fault"),
                ("Bills cannot be shared. Add split_bill.", "warning"),
            )
        ),
    ],
)
def test_check_is_sure_only_of_what_it_can_see(tmp_path, instruction, expected):
    assert checked(tmp_path, {"instruction.md": instruction}) == expected


@pytest.mark.parametrize(
    ("notes", "deciding", "is_fair"),
    [("", "test_new", False), ("split_bill", "test_new", True), ("", "test_total", True)],
)
def test_a_mined_task_is_read_from_its_archive_and_its_plan(tmp_path, notes, deciding, is_fair):
    write_files(tmp_path / "project", START | {"NOTES": notes})
    shutil.make_archive(tmp_path / "bench/source", "gztar", tmp_path / "project")
    files = {
        "instruction.md": "---\nsetup: [./install]\n---\nShare a bill.",
        "bench.yml": "environment: {source: ../../source.tar.gz}\n",
        "environment.patch": adding({"other": "text\n"}),
        "tests/verify": "true  # not verification_test.py\n",
        "tests/hidden/tests.diff": diff(START, with_test("cart.split_bill([1])")),
        "tests/hidden/plan.json": json.dumps({"fail_to_pass": [f"test_cart::{deciding}"]}),
    }
    assert (("unstated-requirement", "fault") not in checked(tmp_path / "bench", files)) == is_fair


@pytest.mark.parametrize(
    ("attempts", "is_suspect"),
    [
        (["c", "c", "abc"], True),
        (["c", "c", "nop:abc", "oracle:"], True),
        (["c", "abc"], False),
        (["c", "c", ""], False),
        (["c", "c", "b"], False),
        (["c", "c", "ab"], False),
        (["c", "c", "nop:c"], False),
        (["bc", "bc"], False),
        (["c", "old:c"], False),
    ],
)
def test_a_test_that_stops_every_good_attempt_is_suspect(tmp_path, monkeypatch, capsys, attempts, is_suspect):
    monkeypatch.chdir(tmp_path)
    assert checked(tmp_path, {"instruction.md": "Add split_bill."}) == []
    digest = load_bench(tmp_path).tasks[0].task_digest
    for number, attempt in enumerate(attempts):
        who, _, failed = attempt.rpartition(":")
        fields = {"task_digest": "0" if who == "old" else digest, "agent": who or "miniswen"}
        trial = store(tmp_path / "runs", f"cart__{number:07}", float(not failed), **fields)
        checks = {f"test_{name}": "fail" if name in failed else "pass" for name in "abc"}
        (trial / "checks.json").write_text(json.dumps({"checks": checks}))
    assert main(["check", "--static", "--strict"]) == is_suspect
    assert ("`test_c` is all that 2 of" in capsys.readouterr().out) == is_suspect
