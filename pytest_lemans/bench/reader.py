"""Reads a task's folder in the gem's format, and hands one with a task.toml on."""

import os
import unicodedata
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from pytest_lemans.bench.config import Config, ConfigReader
from pytest_lemans.bench.digests import DIGEST_LENGTH, Hasher, Tree
from pytest_lemans.bench.documents import DocumentError, decode, parse_mapping, split_frontmatter
from pytest_lemans.bench.effective import EffectiveSettings
from pytest_lemans.bench.graders import Graders
from pytest_lemans.bench.layout import Layout
from pytest_lemans.bench.locate import BENCH_FILES, INSTRUCTION, LABELS, TASK_TOML
from pytest_lemans.bench.problems import Problems
from pytest_lemans.bench.schema import Frontmatter, TaskLabels
from pytest_lemans.bench.steps import several_steps, single_step
from pytest_lemans.bench.task import Overrides, Task
from pytest_lemans.bench.validation import Validated, validate

# What keeps an empty folder in git, and what file managers leave in one.
_PLACEHOLDERS = frozenset({".gitkeep", ".keep", ".gitignore", "Thumbs.db", "desktop.ini", "._.DS_Store"})


@dataclass(frozen=True)
class TaskReader:
    bench: Config
    overrides: Overrides
    configs: ConfigReader
    hasher: Hasher
    problems: Problems
    linked_folders: set[Path] = field(default_factory=set)
    """Folders outside the tasks that hold tests or solutions."""

    def read(self, directory: Path) -> Task | None:
        """None for a folder that is empty, or too broken to describe. Faults go to `problems`."""
        tree = self.hasher.tree(directory)
        if not tree.links and all(name.rpartition("/")[2] in _PLACEHOLDERS for name in tree.files):
            return None
        file = directory / INSTRUCTION
        config = self._config(directory, tree)
        if os.path.isfile(directory / TASK_TOML):
            # Only benches that have such tasks pay for building their schema.
            from pytest_lemans.bench.harbor.reader import read_task

            name = self._name(TaskLabels(), directory)
            return read_task(directory, name, config, self.overrides, self.hasher, self.problems)
        labels = self._labels(directory, tree)
        instruction = self._instruction(file, tree)
        if instruction is None:
            return None
        validated, text = instruction
        frontmatter = validated.settings.model_copy(update=_left_to(labels, validated.settings))

        layout = Layout(directory, tree, self.hasher, self.problems)
        self.linked_folders.update(layout.linked_folders())
        multistep = frontmatter.multistep or ("multistep" in validated.rejected and bool(layout.step_entries))
        steps = (several_steps if multistep else single_step)(text, layout, config.verification)
        settings = EffectiveSettings(config, frontmatter, self.overrides, file, tree, self.hasher, self.problems)
        verifier, graders = settings.verifier(), Graders(self.hasher, self.problems)
        task = Task(
            name=self._name(frontmatter, directory),
            directory=directory,
            instruction_file=file,
            steps=tuple(graders.with_own_grader(step, config.verification, verifier) for step in steps),
            environment=settings.environment(len(steps)),
            agent=settings.agent(),
            verifier=verifier,
            task_digest=tree.digest[:DIGEST_LENGTH],
            files_digest=tree.files_digest[:DIGEST_LENGTH],
            profile_digest=config.digest,
            description=frontmatter.description,
            difficulty=frontmatter.difficulty,
            tags=frontmatter.tags,
            metadata=frontmatter.metadata,
            variants={name: settings.agent(name) for name in self.bench.variants},
        )
        if not config.doubts("verifier"):
            graders.check(task, config.verification, tree.files)
        return task

    def report_faults(self, config: Config) -> None:
        for (key, message), file in config.faults.items():
            if not config.doubts(key) and not (key == "agent.name" and self.overrides.agent):
                self.problems.error(file, key, message)

    def _config(self, directory: Path, tree: Tree) -> Config:
        name = next((name for name in BENCH_FILES if name in tree.contents), None)
        if name is None:
            return self.bench
        config = self.configs.read(directory / name, default_parent=self.bench, content=tree.contents[name])
        self.report_faults(config)
        if "agent" in config.own.model_fields_set and config.own.agent.model not in (
            (),
            self.bench.settings.agent.model,
        ):
            self.problems.warn(config.file, "agent.model", "ignored in a task's file; name models in the bench's")
        if config.variants.keys() != self.bench.variants.keys():
            message = "a task's file can only change the bench's variants; add or remove them in the bench's"
            self.problems.warn(config.file, "agent.variants", message)
        return config

    def _labels(self, directory: Path, tree: Tree) -> TaskLabels:
        if LABELS not in tree.contents:
            return TaskLabels()
        try:
            warn = partial(self.problems.warn, directory / LABELS, "")
            document = parse_mapping(decode(tree.contents[LABELS], warn))
        except DocumentError as error:
            self.problems.error(directory / LABELS, "", str(error))
            return TaskLabels()
        return validate(TaskLabels, document, directory / LABELS, self.problems).settings

    def _name(self, labels: TaskLabels, directory: Path) -> str:
        """With composed accents, so that a task has one name on every machine."""
        name = labels.name or directory.name
        if any(unicodedata.category(character) == "Cs" for character in name):
            self.problems.error(directory, "", "the task's name is not UTF-8 text; rename it")
        return unicodedata.normalize("NFC", name)

    def _instruction(self, file: Path, tree: Tree) -> tuple[Validated[Frontmatter], str] | None:
        if INSTRUCTION not in tree.contents:
            if not file.is_file():
                self.problems.error(file, "", "the file is missing; add it, or move its folder out of the tasks")
            return None
        try:
            warn = partial(self.problems.warn, file, "")
            document, text = split_frontmatter(decode(tree.contents[INSTRUCTION], warn))
        except DocumentError as error:
            self.problems.error(file, "", str(error))
            return None
        if not text.strip():
            self.problems.error(file, "", "the agent gets no text; write the task below the frontmatter")
        document = replace(document, values=self._without_bench_keys(file, document.values))
        return validate(Frontmatter, document, file, self.problems), text

    def _without_bench_keys(self, file: Path, written: dict[Any, Any]) -> dict[Any, Any]:
        """Their author expects them to change the trial, whatever they are called."""
        refused = ["overrides"] if "overrides" in written else []
        kept = {key: value for key, value in written.items() if key != "overrides"}
        if isinstance(verifier := written.get("verifier"), dict):
            refused += [f"verifier.{key}" for key in verifier if key != "setup"]
            kept["verifier"] = {"setup": verifier.get("setup")}
        for key in refused:
            self.problems.error(
                file, key, "not allowed in frontmatter; put the setting in a bench.yml beside this file"
            )
        return kept


def _left_to(labels: TaskLabels, frontmatter: Frontmatter) -> dict[str, Any]:
    """The values of `task.yml` for the keys that the frontmatter does not set."""
    return {key: getattr(labels, key) for key in labels.model_fields_set - frontmatter.model_fields_set}
