"""Turn HumanEval (HumanEval.jsonl.gz, from github.com/openai/human-eval) into a bench, one task a problem."""

import argparse
import gzip
import json
import re
import sys
import zlib
from dataclasses import dataclass, fields
from pathlib import Path

BENCH = """\
version: 1
environment:
  backend: local
  network: { mode: none }
agent:
  name: oracle
  timeout: 5m
  step_limit: 20
  cost_limit: 0.25
  environment:
    network: { mode: none }
verifier:
  timeout: 1m
"""

INSTRUCTION = """\
---
description: Write {function}
tags: [humaneval]
---
The function `{function}` in `/app/solution.py` has a docstring but does nothing yet. Write its body.
"""

# Some checks call the problem's helpers, or the function itself, by name. They get the reference's, not the agent's.
GRADER = """\
{reference}

{checks}


def test_solution():
    from solution import {function} as candidate

    check(candidate)
"""


@dataclass(frozen=True)
class Problem:
    task_id: str
    prompt: str
    entry_point: str
    canonical_solution: str
    test: str


def read_problems(path: Path) -> list[Problem]:
    data = path.read_bytes()
    text = (gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data).decode("utf-8-sig")
    records = [json.loads(line) for line in text.split("\n") if line.strip()]
    if not records:
        raise ValueError("it is empty")
    return [Problem(*(record[field.name] for field in fields(Problem))) for record in records]


def task_name(problem: Problem) -> str:
    """`HumanEval/7` gives `humaneval-007`, which sorts."""
    return "-".join(word.zfill(3) if word.isdigit() else word for word in re.findall(r"\w+", problem.task_id.lower()))


def task_files(problem: Problem) -> dict[str, str]:
    reference = problem.prompt + problem.canonical_solution
    lines = problem.prompt.removesuffix("\n").split("\n")
    patch_header = "diff --git a/solution.py b/solution.py\nnew file mode 100644\n--- /dev/null\n+++ b/solution.py\n"
    return {
        "instruction.md": INSTRUCTION.format(function=problem.entry_point),
        "environment.patch": f"{patch_header}@@ -0,0 +1,{len(lines)} @@\n" + "".join(f"+{line}\n" for line in lines),
        "verification_test.py": GRADER.format(reference=reference, checks=problem.test, function=problem.entry_point),
        "solution/solution.py": reference,
        "solution/solve.sh": "cp /solution/solution.py /app/solution.py\n",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE", help="the problems, gzipped or not")
    parser.add_argument("directory", type=Path, metavar="DIR", help="a new or empty folder for the bench")
    arguments = parser.parse_args()
    directory: Path = arguments.directory
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        sys.exit(f"{directory} is in use. Name a new or empty folder.")
    try:
        problems = read_problems(arguments.file)
    except KeyError as error:
        sys.exit(f"{arguments.file} is not HumanEval: a problem has no {error}.")
    except (OSError, EOFError, ValueError, TypeError, zlib.error) as error:
        sys.exit(f"{arguments.file} cannot be read as HumanEval's JSON lines: {error}")

    for problem in problems:
        for name, text in task_files(problem).items():
            path = directory / "tasks" / task_name(problem) / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
    (directory / "bench.yml").write_text(BENCH, encoding="utf-8")
    print(f"{len(problems)} tasks in {directory}")


if __name__ == "__main__":
    main()
