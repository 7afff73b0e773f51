"""Reads a task's folder in the gem's format."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_lemans.bench.config import Config, ConfigReader
from pytest_lemans.bench.digests import DIGEST_LENGTH, Hasher, Tree
from pytest_lemans.bench.documents import DocumentError, decode, split_frontmatter
from pytest_lemans.bench.effective import EffectiveSettings
from pytest_lemans.bench.layout import GRADERS, Layout
from pytest_lemans.bench.locate import BENCH_FILES, INSTRUCTION
from pytest_lemans.bench.problems import Problems
from pytest_lemans.bench.schema import Frontmatter
from pytest_lemans.bench.steps import several_steps, single_step
from pytest_lemans.bench.task import Overrides, Task
from pytest_lemans.bench.validation import Validated, validate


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
        if not tree.files and not tree.links:
            return None
        file = directory / INSTRUCTION
        config = self._config(directory, tree)
        instruction = self._instruction(file, tree)
        if instruction is None:
            return None
        validated, text = instruction
        frontmatter = validated.settings

        layout = Layout(directory, tree, self.hasher, self.problems)
        self.linked_folders.update(layout.linked_folders())
        multistep = frontmatter.multistep or ("multistep" in validated.rejected and bool(layout.step_entries))
        steps = (several_steps if multistep else single_step)(text, layout, config.verification)
        settings = EffectiveSettings(config, frontmatter, self.overrides, file, tree, self.hasher, self.problems)
        task = Task(
            name=frontmatter.name or directory.name,
            directory=directory,
            instruction_file=file,
            steps=steps,
            environment=settings.environment(len(steps)),
            agent=settings.agent(),
            verifier=settings.verifier(),
            task_digest=tree.digest[:DIGEST_LENGTH],
            profile_digest=config.digest,
            description=frontmatter.description,
            difficulty=frontmatter.difficulty,
            tags=frontmatter.tags,
            metadata=frontmatter.metadata,
        )
        if not config.doubts("verifier"):
            self._require_graders(task)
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
        return config

    def _instruction(self, file: Path, tree: Tree) -> tuple[Validated[Frontmatter], str] | None:
        if INSTRUCTION not in tree.contents:
            if not file.is_file():
                self.problems.error(file, "", "the file is missing; add it, or move its folder out of the tasks")
            return None
        try:
            written, text = split_frontmatter(decode(tree.contents[INSTRUCTION]))
        except DocumentError as error:
            self.problems.error(file, "", str(error))
            return None
        if not text.strip():
            self.problems.warn(file, "", "the agent gets no text; write the task below the frontmatter")
        return validate(Frontmatter, self._without_bench_keys(file, written), file, self.problems), text

    def _without_bench_keys(self, file: Path, written: dict[Any, Any]) -> dict[Any, Any]:
        """These are errors, where other unknown keys are warnings: their author expects them to change the trial."""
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

    def _require_graders(self, task: Task) -> None:
        verifier = task.verifier
        # A command that runs first may still write the grader.
        if verifier.command or verifier.preverify or verifier.setup.commands:
            return
        for number, step in enumerate(task.steps, 1):
            if step.tests and not any(file.name in GRADERS for file in step.tests):
                folder = "tests" if number == len(task.steps) else f"tests.{number}"
                message = f"nothing would run the tests; add one of {', '.join(GRADERS)}, or set `verifier.command`"
                self.problems.error(task.directory / folder, "", message)
