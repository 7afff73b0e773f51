from pathlib import Path

import pytest

from pytest_lemans.authoring import leaks
from pytest_lemans.authoring.lint import static_findings
from pytest_lemans.bench.load import load_bench
from pytest_lemans.cli.main import main
from pytest_lemans.sandboxes import builtin_backends
from tests.support.benches import THREE_STEPS, adding, write_bench, write_files

GRADER = "from cart import total\n\n\ndef test_total_applies_discount():\n    assert total([(10, 2)], 0.5) == 10\n"
LOGIC = (
    "subtotal = sum(price * count for price, count in items)",
    "reduction = round(subtotal * discount, 2)",
    "floor = min(price for price, _ in items)",
    "return max(subtotal - reduction, floor)",
)
SIGNATURE = "def total(items: list[tuple[int, int]], discount: float = 0) -> float:"
REFUSAL = 'raise ValueError("the discount must lie between 0 and 1 (inclusive)")'
CART = f"from decimal import Decimal, ROUND_HALF_UP\n{SIGNATURE}\n" + "".join(f"    {x}\n" for x in (REFUSAL, *LOGIC))
SOLUTION = adding({"cart.py": CART})
TASK = {"instruction.md": "Add cart.total.\n", "verification_test.py": GRADER, "solution.patch": SOLUTION}
PINNED = "FROM debian@sha256:" + "a" * 64 + "\n"
COPY_ALL = PINNED + "COPY . /app\n"
DOCKER = {"backend": "docker"}


def found(root):
    """These tasks' instructions are mere stubs; test_fairness.py has the rule that says so."""
    return [finding for finding in all_found(root) if finding.rule != "unstated-requirement"]


def all_found(root):
    bench = load_bench(root)
    return static_findings(bench, bench.tasks, builtin_backends())


def kinds(findings):
    return [(finding.rule, finding.severity) for finding in findings]


@pytest.fixture
def check(tmp_path, monkeypatch):
    """The findings of a bench with one task, which gets `files` on top of a sound task's."""
    monkeypatch.chdir(tmp_path)

    def run(files=None, **sections):
        return found(write_bench(tmp_path, {"cart": TASK | (files or {})}, **sections))

    return run


@pytest.mark.parametrize("flags", [None, [], ["--ruby"]])
def test_the_shipped_benches_are_clean(tmp_path, flags):
    if flags is not None:
        assert main(["init", str(tmp_path), "--backend", "local", *flags]) == 0
    assert all_found(Path(__file__).parents[2] / "example_bench" if flags is None else tmp_path) == []


def test_unknown_keys_go_to_their_task_however_many_share_them(tmp_path):
    tasks = {f"t{n}": TASK | {"instruction.md": "---\nowner: [a]\n---\nAdd cart.total.\n"} for n in range(8)}
    bench = load_bench(write_bench(tmp_path, tasks | {"t": TASK}, agent={"notes": "1m"}))
    findings = static_findings(bench, bench.tasks, builtin_backends())
    assert [finding.task for finding in findings] == [None, *tasks]
    assert set(kinds(findings)) == {("unknown-key", "warning")}
    assert findings[0].message.endswith("bench.yml: agent.notes: unknown key, ignored")
    assert findings[0].fix.startswith("use one of: name, model")
    assert [finding.task for finding in static_findings(bench, bench.tasks[-1:], builtin_backends())] == [None, "t7"]


@pytest.mark.parametrize(
    ("dockerfile", "files", "severity"),
    [
        (COPY_ALL, {"environment/notes/old.txt": GRADER}, "fault"),
        (COPY_ALL, {"environment/old.txt": "\ufeff" + GRADER.replace("\n", "\r\n")}, "fault"),
        (PINNED + 'ADD --chown=1 ["./*.diff", "/x/"]\n', {"environment/fix.diff": SOLUTION}, "fault"),
        (PINNED + "copy a \\\n # why\n  src/ /x/\n", {"environment/src/fix": SOLUTION}, "fault"),
        (COPY_ALL, {"mutants/off.patch": SOLUTION + "+1\n", "environment/m": SOLUTION + "+1\n"}, "fault"),
        (COPY_ALL, {"alternatives/b.patch": SOLUTION + "+2\n", "environment/b": SOLUTION + "+2\n"}, "fault"),
        (COPY_ALL, {"environment/t/a.py": GRADER, "environment/.dockerignore": "t\n!t/a.py\n"}, "fault"),
        (f"{PINNED[:-1]} AS a\nCOPY . /x\nFROM a\n", {"environment/t.py": GRADER}, "fault"),
        (f"{PINNED[:-1]} AS a\nCOPY . /x\n{PINNED}", {"environment/t.py": GRADER}, "warning"),
        (PINNED + "COPY src /app\n", {"environment/src2/t.py": GRADER}, "warning"),
        (COPY_ALL, {"environment/cart.py": CART}, "warning"),
        (COPY_ALL, {"tests/data.csv": "1,2\n" * 20, "environment/data.csv": "1,2\n" * 20}, "warning"),
        (COPY_ALL, {"environment/t/a.py": GRADER, "environment/.dockerignore": "# no\r\n**/*.py\r\n"}, None),
        (COPY_ALL, {"environment/a.py": GRADER, "environment/Dockerfile.dockerignore": "a.py\n"}, None),
        (COPY_ALL, {"environment/verification_test.py": GRADER.replace("0.5", "0.1")}, None),
        (COPY_ALL, {"tests/__init__.py": "", "environment/__init__.py": ""}, None),
    ],
)
def test_copies_in_the_build_context(check, dockerfile, files, severity):
    findings = check({"environment/Dockerfile": dockerfile, **files}, environment=DOCKER)
    assert kinds(findings) == ([("leak-in-build-context", severity)] if severity else [])


def test_a_leak_names_the_file_the_line_and_the_fix(check):
    [finding] = check({"environment/Dockerfile": COPY_ALL, "environment/old.py": GRADER}, environment=DOCKER)
    assert finding.task == "cart"
    assert finding.message == (
        "tasks/cart/environment/old.py is a copy of the hidden test tasks/cart/verification_test.py, and is in the "
        "build context of tasks/cart/environment/Dockerfile; line 2 copies it into the image"
    )
    assert "add `old.py` to the .dockerignore" in finding.fix


def test_an_image_that_local_does_not_run_is_only_a_risk(check):
    findings = check({"environment/Dockerfile": "FROM debian\nCOPY . .\n", "environment/old.py": GRADER})
    assert kinds(findings) == [("leak-in-build-context", "warning")]


def test_a_context_that_holds_the_bench_is_read_once(tmp_path, monkeypatch):
    read, fingerprint = [], leaks.file_fingerprint
    monkeypatch.setattr(leaks, "file_fingerprint", lambda path: read.append(path) or fingerprint(path))
    write_files(tmp_path, {"Dockerfile": COPY_ALL})
    tasks = {f"t{n}": {"tests/test.sh": f"exit {n}\n"} for n in range(3)} | {"u": TASK, "v": TASK}
    write_bench(tmp_path, tasks, environment=DOCKER | {"dockerfile": "Dockerfile"})
    faults = [finding for finding in found(tmp_path) if finding.severity == "fault"]
    assert [finding.task for finding in faults] == ["t0", "t1", "t2", "u", "u", "v", "v"]
    assert all("is a copy" not in finding.message for finding in faults)
    assert len(read) == len(set(read)) > 0

    write_files(tmp_path, {".dockerignore": "tasks\n"})
    assert "leak-in-build-context" not in [finding.rule for finding in found(tmp_path)]


def with_setup(commands):
    return {"instruction.md": f"---\nsetup: {{files: [[solution.patch, x]], commands: [{commands}]}}\n---\nDo it.\n"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (with_setup("cp /lemans/setup/x /app"), [("leak-in-setup", "fault")]),
        (with_setup("cp -r /lemans/setup/. /app"), [("leak-in-setup", "fault")]),
        (with_setup("git apply -R /lemans/setup/x"), [("leak-in-setup", "warning")]),
        ({"instruction.md": "---\nverifier: {setup: {files: [solution.patch]}}\n---\nDo it.\n"}, []),
        ({"bench.yml": "agent: {files: [[solution.patch, hint]]}\n"}, [("leak-in-agent-files", "fault")]),
        ({"bench.yml": "agent: {files: [[instruction.md, hint]]}\n"}, []),
        ({"environment.patch": adding({"a": "b\n", "test_cart.py": GRADER})}, [("leak-in-starting-state", "fault")]),
        ({"environment.patch": adding({"fix.diff": SOLUTION})}, [("leak-in-starting-state", "fault")]),
        ({"environment.patch": adding({"cart.py.orig": CART})}, [("leak-in-starting-state", "warning")]),
        ({"environment.patch": adding({"test_cart.py": GRADER.replace("0.5", "0")})}, []),
    ],
)
def test_other_ways_into_the_sandbox(check, files, expected):
    assert kinds(check(files)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("```\n" + "\n".join(LOGIC) + "\n```", [("solution-in-instruction", "fault")]),
        ("Use `reduction=round(subtotal*discount,\n2)`.", [("solution-in-instruction", "warning")]),
        ("Make test_total_applies_discount pass.", [("test-name-in-instruction", "warning")]),
        (f"Write `{SIGNATURE}`, with `from decimal import Decimal, ROUND_HALF_UP`. Else `{REFUSAL}`.", []),
        ("See test_total_applies_discount.py and test_total_applies_discount_twice.", []),
    ],
)
def test_what_the_instruction_gives_away(check, text, expected):
    findings = check({"instruction.md": text})
    assert kinds(findings) == expected
    assert all(finding.message.startswith("tasks/cart/instruction.md ") for finding in findings)


@pytest.mark.parametrize("place", ["patch", "image"])
def test_the_instruction_may_quote_the_starting_state(check, place):
    start = f"{LOGIC[0]}\ndef test_total_applies_discount(): pass\n"
    files = {"environment/Dockerfile": COPY_ALL, "instruction.md": f"`{LOGIC[0]}` fails test_total_applies_discount"}
    files |= {"environment.patch": adding({"old.py": start})} if place == "patch" else {"environment/old.py": start}
    assert check(files, environment=DOCKER) == []


@pytest.mark.parametrize(("text", "count"), [('Pass "rounds half a cent up".', 1), ("It rounds half a cent up.", 0)])
def test_a_title_counts_only_when_quoted(check, text, count):
    files = {"tests/cart.test.js": "test('rounds half a cent up', () => {})\n", "instruction.md": text}
    files["tests/verify"] = "node --test /tests/cart.test.js && /tests/lemans-pytest"
    assert kinds(check(files)) == [("test-name-in-instruction", "warning")] * count


@pytest.mark.parametrize(("step", "expected"), [("One", [("solution-in-instruction", "fault")]), ("Three", [])])
def test_a_step_may_quote_earlier_solutions_but_no_later_one(tmp_path, step, expected):
    files = {"verification_test.py": GRADER, "solution.2.patch": SOLUTION}
    files["instruction.md"] = THREE_STEPS.replace(step, "\n".join(LOGIC))
    assert kinds(found(write_bench(tmp_path, {"cart": files}))) == expected


@pytest.mark.parametrize(
    ("image", "moves"),
    [
        *((image, True) for image in ("debian", "debian:latest", "python:3.12-slim", "10.1.2.3:5000/shop")),
        *(
            (image, False)
            for image in ("python:3.12.4-slim", "debian:bookworm-20240110", "a:sha-3f2c1ab", "a@sha256:1")
        ),
    ],
)
def test_moving_references(check, image, moves):
    assert kinds(check(environment=DOCKER | {"image": image})) == [("moving-image-tag", "warning")] * moves
    assert check(environment={"image": image}) == []


def test_moving_bases_of_a_dockerfile(check):
    dockerfile = """ARG TAG=3.12 PIN="1.2.3"
FROM --platform=$BUILDPLATFORM python:${TAG}-slim AS Build
RUN python <<END
from os import path
END
FROM node:$PIN as tools
FROM \\
  ${BASE:-ruby:3}
FROM scratch
# FROM alpine
FROM build
COPY --from=tools /a /a
COPY --from=0 /a /a
COPY --from=busybox /bin/sh /sh
"""
    findings = check({"environment/Dockerfile": dockerfile.replace("\n", "\r\n")}, environment=DOCKER)
    places = [(finding.message.split(":")[1], finding.message.split("`")[1]) for finding in findings]
    assert places == [("2", "python:3.12-slim"), ("7", "ruby:3"), ("14", "busybox")]


@pytest.mark.parametrize(
    ("hosts", "count"),
    [
        (None, 1),
        (["0.0.0.0/0"], 1),
        (["raw.githubusercontent.com"], 1),
        (["pypi.org", "10.0.0.0/8", "notgithub.com"], 0),
    ],
)
def test_open_agent_networks(check, hosts, count):
    network = {"mode": "allowlist", "hosts": hosts} if hosts else {"mode": "public"}
    assert kinds(check(agent={"environment": {"network": network}})) == [("open-agent-network", "warning")] * count


@pytest.mark.parametrize(
    ("sections", "key", "severity"),
    [
        ({"agent": {"timeout": "1m", "exec_timeout": "2m"}}, "agent.exec_timeout", "warning"),
        ({"agent": {"timeout": 0}}, "agent.timeout", "warning"),
        ({"agent": {"variants": {"a": {}, "b": {"exec_timeout": 0}}}}, "agent.variants.b.exec_timeout", "fault"),
        ({"agent": {"exec_timeout": 0, "variants": {"a": {}, "b": {}}}}, "agent.exec_timeout", "fault"),
        ({"verifier": {"timeout": 0}}, "verifier.timeout", "fault"),
        ({"environment": {"build_timeout": 0}}, "environment.build_timeout", "fault"),
        ({"environment": DOCKER | {"image": "a:1.2.3", "sandbox_ttl": "20m"}}, "environment.sandbox_ttl", "fault"),
        ({"environment": DOCKER | {"image": "a:1.2.3", "sandbox_ttl": "49m"}}, "environment.sandbox_ttl", "warning"),
        ({"environment": {"sandbox_ttl": "20m"}}, "environment.sandbox_ttl", "warning"),
    ],
)
def test_contradictory_limits(check, sections, key, severity):
    [finding] = check(**sections)
    assert (finding.rule, finding.severity) == ("contradictory-limits", severity)
    assert finding.message.startswith(f"bench.yml: {key}: ")


def test_limits_that_just_fit(check):
    agent = {"timeout": "30m", "exec_timeout": "30m", "step_limit": 0, "cost_limit": 0}
    assert check(agent=agent, environment={"sandbox_ttl": "50m"}) == []


def test_what_holds_for_all_tasks_is_said_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path, {"environment/Dockerfile": "FROM debian\n"})
    tasks = {"a": TASK, "b": TASK | {"bench.yml": "agent: {exec_timeout: 0}\n"}}
    findings = found(
        write_bench(tmp_path, tasks, environment=DOCKER, agent={"environment": {"network": {"mode": "public"}}})
    )
    assert [(finding.task, finding.rule, finding.message.partition(":")[0]) for finding in findings] == [
        (None, "moving-image-tag", "environment/Dockerfile"),
        (None, "open-agent-network", "bench.yml"),
        ("b", "contradictory-limits", "tasks/b/bench.yml"),
    ]
