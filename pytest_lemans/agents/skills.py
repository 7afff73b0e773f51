"""Tells a model of its skills, for an agent that has no way of its own."""

from contextlib import suppress

from pytest_lemans.agents.protocol import SKILLS_DIRECTORY, AgentContext
from pytest_lemans.text import one_line

_LONGEST_LIST = 30_000
_LONGEST_DESCRIPTION = 1024
_NEXT = "\n--- lemans: the skill "
_READ_HEADS = f"""
cd {SKILLS_DIRECTORY} && for file in */SKILL.md */*/SKILL.md; do
    [[ ! -f $file ]] || {{ printf '%s%s\\n' '{_NEXT}' "$file"; head -c 8192 -- "$file" | sed '2,/^---/!{{1!d;}}'; }}
done | head -c 190000
"""
_INTRODUCTION = (
    "# Skills\n\nEach of these files tells how to do one kind of work. When one fits the task, read it first and "
    "follow it. Paths in it start at its folder.\n"
)


def skills_note(context: AgentContext) -> str:
    """Empty if there are none."""
    if not context.task.agent.has_skills:
        return ""
    # It loads YAML, which a worker needs for nothing else.
    from pytest_lemans.bench.documents import DocumentError, split_frontmatter

    lines, room = [], _LONGEST_LIST
    for entry in context.sandbox.exec(_READ_HEADS, cwd="/").output.split(_NEXT)[1:]:
        file, _, head = entry.partition("\n")
        stated = {}
        with suppress(DocumentError):
            stated = split_frontmatter(head.removeprefix("\ufeff").replace("\r\n", "\n"))[0].values
        name, description = (
            text if isinstance(text := stated.get(key), str) else "" for key in ("name", "description")
        )
        name = one_line(name or file.removesuffix("/SKILL.md"), 100)
        line = f"- {name} ({SKILLS_DIRECTORY}/{one_line(file, 600)}): {one_line(description, _LONGEST_DESCRIPTION)}"
        if (room := room - len(line)) < 0:
            lines.append(f"- There are more in {SKILLS_DIRECTORY}.")
            break
        lines.append(line.removesuffix(": "))
    return "\n".join([_INTRODUCTION, *lines]) if lines else ""
