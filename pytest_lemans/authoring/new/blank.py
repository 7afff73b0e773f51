"""A small working task, to be edited into a real one."""

from pathlib import Path

from pytest_lemans.authoring.new.folder import Draft
from pytest_lemans.authoring.new.instruction import instruction_text
from pytest_lemans.bench.locate import INSTRUCTION

_NOTE = """\
A PLACEHOLDER. Replace each part, and run `lemans check` as you go:
  the text below this frontmatter   all that the agent is told
  environment.patch                 the code that it starts from
  verification_test.{extension}              the hidden grader
  solution.patch                    a right answer: git diff --binary --output=solution.patch"""
_TEXT = """\
`greet` in {workdir}/greeting.{extension} greets the world, whatever name it is given. Make it greet that name in the
same words. Without a name, it must still greet the world."""


def blank_draft(example: Path, workdir: str) -> Draft:
    """`example` holds the templates of a task's patches and grader."""
    files = {path.stem: path.read_bytes() for path in sorted(example.glob("*.template"))}
    extension = "rb" if "verification_test.rb" in files else "py"
    settings = {"description": "A placeholder", "difficulty": "easy", "tags": []}
    text = _TEXT.format(workdir=workdir.rstrip("/"), extension=extension)
    return Draft({INSTRUCTION: instruction_text(_NOTE.format(extension=extension), settings, text), **files})
