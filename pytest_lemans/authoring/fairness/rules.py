"""Whether a task is fair: its instruction says all that the tests demand, and not how to do it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from pytest_lemans.authoring.fairness.demands import Demand, Given, deciding_part, tests_in, unstated, used_names
from pytest_lemans.authoring.fairness.giveaway import Verdict, given_lines, given_recipes, logic_of
from pytest_lemans.authoring.fairness.interface import described
from pytest_lemans.authoring.fairness.source import Source, changes_of, sources_of, squeezed

UNSTATED = "unstated-requirement"
GIVEN_AWAY = "solution-in-instruction"
_EMPTY_WORD = re.compile(
    "add|and|app|are|but|def|end|fix|for|from|func|more|new|not|project|self|spec|test|that|the|this|use|when|with|work"
)


@dataclass(frozen=True)
class Case:
    instruction: str
    tests: str
    """A unified diff of the hidden tests against the starting files."""
    solution: str
    """Likewise. A script counts as a new file."""
    starting: Mapping[str, str]
    """The text files that the agent starts with, by path."""
    deciding: Sequence[str] = ()
    """The tests that go from fail to pass, as their runner spells them, where known."""


@dataclass(frozen=True)
class Flaw:
    rule: str
    message: str


def flaws(case: Case) -> list[Flaw]:
    reading = Reading(case)
    return [
        *(
            Flaw(UNSTATED, f"the tests demand {each}, which the instruction does not give")
            for each in reading.demands()
        ),
        *(Flaw(GIVEN_AWAY, f"the instruction {message}") for message, _ in reading.giveaways()),
    ]


def interface(case: Case, solved: Mapping[str, str]) -> str:
    """Markdown with the signature and documentation of what the tests use and the solution adds or changes.

    `solved` has the solution's files after it is applied. The result is empty if there is nothing to tell.
    """
    reading = Reading(case)
    used: set[str] = set()
    for source in reading.tests:
        # A test that gains one line still calls what its other lines do.
        touched = source.new.union(*(lines for _, lines in tests_in(source) if not source.new.isdisjoint(lines)))
        used |= {token.text for token in used_names([token for token in source.tokens if token.line in touched])}
    return described(case.starting, solved, used, logic_of(reading.solution))


def unmentioned(case: Case) -> list[Flaw]:
    """For a commit's message, which may be about a release or a tidying, and pass over the fix that came with it.

    A deciding test is mentioned if a word of its name is, or of something in the solution that it uses.
    """
    reading, said = Reading(case), _stems(case.instruction)
    solved = {token.text for source in reading.solution for token in source.tokens}
    subjects = [
        (match["name"] or match["title"], solved & {t.text for t in used_names(source.tokens) if t.line in lines})
        for source in reading.tests
        for match, lines in tests_in(source)
        if not source.new.isdisjoint(lines)
    ]

    def is_mentioned(test: str) -> bool:
        subject = [test, *(name for title, names in subjects if title in test for name in names)]
        return not said.isdisjoint(_stems(" ".join(subject)))

    # Old tests also fail while a new one beside them does not compile. One of them must do where none is new.
    titles = [re.compile(rf"{re.escape(title)}(?!\w)") for title, _ in subjects]
    changed = [test for test in case.deciding if any(title.search(test) for title in titles)]
    if not changed and any(map(is_mentioned, case.deciding)):
        return []
    silent = [test for test in changed or case.deciding if not is_mentioned(test)]
    return [Flaw(UNSTATED, f"the instruction says nothing of what {test} tests") for test in silent[:1]]


def _stems(text: str) -> set[str]:
    words = (word.lower().rstrip("s") for word in re.findall(r"[A-Z]?[a-z]{3,}|[A-Z]{3,}", text))
    return {word[:5] for word in words if not _EMPTY_WORD.fullmatch(word)}


class Reading:
    """A case, parsed once."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._edits, self._fixes = changes_of(case.tests), changes_of(case.solution)
        self.solution = [source for change in self._fixes for source in sources_of(change, case.starting)]

    @cached_property
    def tests(self) -> list[Source]:
        sources = [source for change in self._edits for source in sources_of(change, self._case.starting)]
        return deciding_part(sources, self._case.deciding)

    def demands(self) -> list[Demand]:
        return unstated(Given(self._case.instruction, self._readable), self.tests, self._edits, self.solution)

    def giveaways(self) -> Iterator[Verdict]:
        yield from given_lines(self._case.instruction, self.solution, self.is_readable)
        tested = {token.text for source in self.tests for token in used_names(source.new_tokens)}
        yield from given_recipes(self._case.instruction, self.solution, tested)

    def is_readable(self, text: str) -> bool:
        """Whether the agent can read it without the instruction."""
        return squeezed(text) in self._squeezed

    @cached_property
    def _readable(self) -> list[str]:
        """A diff shows some of a starting file too, which counts where that is not at hand."""
        starting = self._case.starting
        shown = [change for change in (*self._edits, *self._fixes) if change.before]
        around = ("\n".join([each.path, *each.before, *(hunk.heading for hunk in each.hunks)]) for each in shown)
        return ["\n".join(starting), *starting.values(), *around]

    @cached_property
    def _squeezed(self) -> str:
        return "\n".join(map(squeezed, self._readable))
