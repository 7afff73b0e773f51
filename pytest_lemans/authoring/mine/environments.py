"""The environments of a mined bench. Each is built once, and serves every commit whose tests run in it."""

import json
import shlex
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_lemans.authoring.mine.stacks import Project, Stack
from pytest_lemans.bench.digests import DOCKERFILE, Hasher
from pytest_lemans.bench.problems import Problems
from pytest_lemans.bench.task import BUILD_SCRIPT, EnvironmentSettings, Image, Network, Resources
from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes.archive import MEGABYTE, Parcel, fetch_files
from pytest_lemans.sandboxes.common import CommandError, bash_script, run_checked
from pytest_lemans.sandboxes.leftovers import sandbox_labels
from pytest_lemans.sandboxes.protocol import Backend, Sandbox, SandboxSpec, capabilities

WORKDIR = "/app"
SOURCE = "source.tar.gz"
BUILD_TIMEOUT = 1800
# Named, so that they are reached also where a company's own mirror answers for them.
REGISTRIES = {
    "python": ("pypi.org", "files.pythonhosted.org"),
    "ruby": ("rubygems.org", "index.rubygems.org"),
    "node": ("registry.npmjs.org",),
    "go": ("proxy.golang.org", "sum.golang.org"),
    "rust": ("index.crates.io", "static.crates.io"),
}
_CONTEXT = "/tmp/context"
_DOCKERFILE = f"""\
FROM {{image}}
ENV PATH=/environment/bin:$PATH
COPY . {_CONTEXT}
RUN cd {_CONTEXT} && bash {BUILD_SCRIPT} && rm -rf {_CONTEXT}
WORKDIR {WORKDIR}
"""
_NOTES = "mined.json"


class NoEnvironment(Exception):
    """Its text is the end of what the installers said."""


@dataclass
class Environment:
    folder: Path
    stack: Stack
    commit: str
    """Whose files its source archive holds."""
    slow: set[str] = field(default_factory=set)
    """Tests that are not worth their time, unless a commit is about them."""
    whole_suite: bool | None = None
    """Whether all tests are quick enough to be run. None until they have been tried."""
    copies: dict[str, list[str]] = field(default_factory=dict)
    """The files outside the workdir whose paths end as one of the project's does."""
    trying: threading.Lock = field(default_factory=threading.Lock)

    @property
    def image(self) -> Image:
        image = Hasher(Problems()).image(None, self.folder / DOCKERFILE)
        assert image
        return image


@dataclass
class Sandboxes:
    backend_name: str
    backend: Backend
    run_id: str
    hidden: tuple[Path, ...]
    host_paths: tuple[Path, ...]
    progress: Callable[[str], None]
    running: set[Sandbox] = field(default_factory=set)
    stopped: bool = False

    def spec(self, stack: Stack, image: Image | None) -> SandboxSpec:
        settings = EnvironmentSettings(
            self.backend_name,
            image,
            WORKDIR,
            Resources(None, 4096, None),
            build_timeout=BUILD_TIMEOUT,
            sandbox_ttl=3 * BUILD_TIMEOUT,
            network=Network("public", REGISTRIES[stack.name]),
        )
        labels = sandbox_labels(task="mining", trial="mining", run=self.run_id)
        return SandboxSpec(
            settings,
            labels,
            policies=(Network("none"),),
            host_paths=self.host_paths,
            hidden_paths=self.hidden,
            progress=self.progress,
        )

    @contextmanager
    def started(self, spec: SandboxSpec) -> Iterator[Sandbox]:
        sandbox = self.backend.start(spec)
        self.running.add(sandbox)
        try:
            if self.stopped:
                raise SandboxError("the mining was stopped")
            yield sandbox
        finally:
            sandbox.stop()
            self.running.discard(sandbox)

    def stop(self) -> None:
        self.stopped = True
        for sandbox in list(self.running):
            sandbox.stop()


class Environments:
    def __init__(self, folder: Path, sandboxes: Sandboxes, setup: Sequence[str], image: str | None) -> None:
        self._folder = folder
        self._sandboxes = sandboxes
        self._setup = list(setup)
        self._image = image
        self._known: dict[str, Environment] = {}
        self._latest: dict[str, Environment] = {}
        self._failures: dict[str, str] = {}
        self._lock = threading.Lock()

    def candidates(self, stack: Stack, project: Project, commit: str) -> Iterator[Environment]:
        """A neighbour's first, and then the commit's own. Raises `NoEnvironment` if that cannot be built."""
        key = stack.key(project)
        with self._lock:
            self._load(stack)
            neighbour = self._known.get(key) or self._latest.get(stack.name) or self._built(stack, project, commit, key)
        yield neighbour
        with self._lock:
            own = self._known.get(key) or self._built(stack, project, commit, key)
        if own is not neighbour:
            yield own

    def worked(self, environment: Environment) -> None:
        self._latest[environment.stack.name] = environment

    def remove_unused(self, used: set[Path]) -> None:
        for environment in self._known.values():
            if environment.folder not in used:
                shutil.rmtree(environment.folder, ignore_errors=True)

    def _load(self, stack: Stack) -> None:
        """Those of an earlier mining with the same flags."""
        for file in () if stack.name in self._latest else sorted(self._folder.glob(f"{stack.name}-*/{_NOTES}")):
            notes = json.loads(file.read_bytes())
            if (notes["setup"], notes["image"]) == (self._setup, self._image):
                environment = self._known.setdefault(notes["key"], Environment(file.parent, stack, notes["commit"]))
                self._latest[stack.name] = environment

    def _built(self, stack: Stack, project: Project, commit: str, key: str) -> Environment:
        if key in self._failures:
            raise NoEnvironment(self._failures[key])
        self._sandboxes.progress(f"finding out how to install {commit[:7]} with {stack.program}")
        script = f"# needs: {stack.program}\nWORKDIR={WORKDIR}\n{bash_script(__file__, 'start')}\n"
        script += bash_script(__file__, stack.name)
        source = project.repository.archive(project.files)
        folder = None
        try:
            files = self._resolved(stack, script, source, stack.inputs(project))
            commands = "".join(f"bash -c {shlex.quote(command)}\n" for command in self._setup)
            script += f'\ninstall\n{commands}find "$WORKDIR" -mindepth 1 -delete\n'
            notes = {"key": key, "commit": commit, "setup": self._setup, "image": self._image}
            files |= {BUILD_SCRIPT: script.encode(), _NOTES: json.dumps(notes).encode(), SOURCE: source}
            files[DOCKERFILE] = _DOCKERFILE.format(image=self._image or stack.image).encode()
            folder = self._write(f"{stack.name}-{commit[:7]}", files)
            environment = Environment(folder, stack, commit)
            with self._sandboxes.started(self._sandboxes.spec(stack, environment.image)):
                pass
        except (CommandError, SandboxError) as error:
            if folder:
                shutil.rmtree(folder)
            self._failures[key] = str(error)
            raise NoEnvironment(str(error)) from error
        self._known[key] = environment
        self._latest.setdefault(stack.name, environment)
        return environment

    def _resolved(self, stack: Stack, script: str, source: bytes, inputs: dict[str, str]) -> dict[str, bytes]:
        """The lock files with which the environment is the same whenever, and wherever, it is built."""
        spec = base_spec(self._sandboxes, stack, self._image)
        given = {name: text.encode() for name, text in inputs.items()}
        with self._sandboxes.started(spec) as sandbox, Parcel(generated={SOURCE: source, **given}) as parcel:
            parcel.deliver(sandbox, _CONTEXT)
            command = f'ENVIRONMENT=/tmp/environment\n{script}\nresolve\nrm "$CONTEXT/{SOURCE}"'
            run_checked(sandbox, "resolving the dependencies", command, timeout=BUILD_TIMEOUT, cwd=_CONTEXT)
            found = fetch_files(sandbox, _CONTEXT, limit=32 * MEGABYTE)
        return {name: content for name, content in found.items() if name in _LOCKS}

    def _write(self, name: str, files: dict[str, bytes]) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".new-", dir=self._folder))
        draft.chmod(0o755)
        for file, content in files.items():
            (draft / file).write_bytes(content)
        names = (f"{name}-{number}" if number > 1 else name for number in range(1, 10_000))
        return draft.rename(self._folder / next(each for each in names if not (self._folder / each).exists()))


_LOCKS = ("requirements.txt", "installable", "Cargo.lock", "package-lock.json", "Gemfile.lock")


def base_spec(sandboxes: Sandboxes, stack: Stack, image: str | None) -> SandboxSpec:
    """For a sandbox that has the language's tools, and nothing of the project."""
    spec = sandboxes.spec(stack, Hasher(Problems()).image(image or stack.image, None))
    if capabilities(sandboxes.backend).runs_image:
        return spec
    from pytest_lemans.sandboxes.local.built import with_toolchain

    return with_toolchain(replace(spec, environment=replace(spec.environment, image=None)), stack.program)
