"""A task's text and files to its steps."""

import re
from pathlib import Path

from pytest_lemans.bench.layout import Layout, StepEntry
from pytest_lemans.bench.locate import INSTRUCTION
from pytest_lemans.bench.task import Step

_DIVIDER = re.compile(r"^---[ \t]*$", re.MULTILINE)


def single_step(text: str, layout: Layout, verification: Path) -> tuple[Step, ...]:
    if layout.step_entries:
        message = (
            f"the task has one step, but files for several ({_listed(layout.step_entries)}); "
            "write `multistep: true` in the frontmatter, or rename them"
        )
        layout.problems.error(layout.directory / INSTRUCTION, "multistep", message)
    return (Step(text, layout.tests(verification), layout.solution()),)


def several_steps(text: str, layout: Layout, verification: Path) -> tuple[Step, ...]:
    instructions = _instructions(text, layout)
    count = len(instructions)
    if count < 2:
        message = (
            f"the text has {'one step' if count else 'no steps'}, and needs two or more; start each step with a "
            "`---` line, after the part that all steps share"
        )
        layout.problems.error(layout.directory / INSTRUCTION, "multistep", message)
        return (Step(text, layout.tests(verification)),)
    _check_numbers(layout, count)

    tests = [layout.step_tests(number, verification) for number in range(1, count)] + [layout.tests(verification)]
    solutions = [layout.step_solution(number) for number in range(1, count + 1)]
    if whole := layout.solution():
        if numbered := [entry for entry in layout.step_entries if not entry.is_test]:
            message = (
                f"the task has a solution without a number, and solutions of steps ({_listed(numbered)}); "
                f"give it its step's number, as in solution.{count}.patch, or remove it"
            )
            layout.problems.error(layout.directory, "", message)
        solutions[0] = whole
    return tuple(map(Step, instructions, tests, solutions))


def _instructions(text: str, layout: Layout) -> list[str]:
    preamble, *sections = (section.strip() for section in _DIVIDER.split(text))
    while sections and not sections[-1]:
        sections.pop()
    if "" in sections:
        message = f"step {sections.index('') + 1} has no text of its own; write some, or remove its `---` line"
        layout.problems.warn(layout.directory / INSTRUCTION, "multistep", message)
    return [f"{preamble}\n\n{section}\n" for section in sections]


def _check_numbers(layout: Layout, count: int) -> None:
    for entry in layout.step_entries:
        if not 1 <= entry.number <= count:
            message = (
                f"there is no step {entry.number}, as {INSTRUCTION} has steps 1 to {count}; renumber or remove this"
            )
        elif entry.is_test and entry.number == count:
            message = f"step {count} is the last, which the tests without a number grade; take `.{count}` off the name"
        else:
            continue
        layout.problems.error(layout.directory / entry.path, "", message)


def _listed(entries: list[StepEntry]) -> str:
    return ", ".join(sorted(entry.path for entry in entries))
