"""Launching orchestrators, and what each is given."""

import argparse
import io
import json
import os
import shlex
import subprocess
import sys
import tarfile
import tempfile
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

import miniswen
import pytest_lemans
from pytest_lemans import __version__
from pytest_lemans.bench.digests import bench_revision
from pytest_lemans.bench.git import run_git
from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.locate import fetched_home, leaves_fetched
from pytest_lemans.bench.task import Bench, Network, Overrides, Task
from pytest_lemans.errors import ConfigError, SandboxError
from pytest_lemans.gateway.client import provider_of
from pytest_lemans.remote import layout, pulling
from pytest_lemans.remote.fan_out import Assignment, run_id
from pytest_lemans.remote.launch_commands import extensions, require_exported
from pytest_lemans.remote.vault import require_snapshot, run_checked, warn
from pytest_lemans.sandboxes.daytona.account import Service
from pytest_lemans.sandboxes.daytona.machine import Machine
from pytest_lemans.text import one_line, printable

# Which of this machine's variables an orchestrator gets: Daytona's, and all that the run's providers read.

_ALWAYS = """
    DAYTONA_API_KEY DAYTONA_TOKEN DAYTONA_JWT_TOKEN DAYTONA_ORGANIZATION_ID DAYTONA_API_URL DAYTONA_SERVER_URL
    DAYTONA_TARGET LEMANS_PROVIDER_ORDER OPENROUTER_PROVIDER_ORDER LEMANS_CALL_TIMEOUT CLAUDE_CODE_OAUTH_TOKEN
    USE_LITELLM_PROXY
"""
# Named one by one, since not every *_API_KEY on a machine is a model provider's, nor is every AZURE_* about models.
_USUAL_PROVIDERS = ("anthropic", "deepseek", "gemini", "mistral", "openai", "openrouter", "perplexity", "xai")
_SETTINGS = ("API_KEY", "AUTH_TOKEN", "API_TOKEN", "API_BASE", "BASE_URL", "API_VERSION", "ACCOUNT_ID", "ORGANIZATION")
_AWS = """
    AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN AWS_BEARER_TOKEN_BEDROCK AWS_REGION_NAME AWS_REGION
    AWS_DEFAULT_REGION AWS_BEDROCK_RUNTIME_ENDPOINT AWS_ROLE_NAME AWS_SESSION_NAME AWS_EXTERNAL_ID AWS_STS_ENDPOINT
    AWS_WEB_IDENTITY_TOKEN
"""
# By the first word of a provider's name: what litellm reads besides that name and one of _SETTINGS.
_OTHERS = {
    "apertis": "STIMA_API_KEY",
    "azure": """
        AZURE_OPENAI_API_KEY AZURE_AD_TOKEN AZURE_CLIENT_ID AZURE_CLIENT_SECRET AZURE_TENANT_ID AZURE_AUTHORITY_HOST
        AZURE_SCOPE AZURE_USERNAME AZURE_PASSWORD
    """,
    "bedrock": _AWS,
    "cohere": "CO_API_KEY",
    "databricks": "DATABRICKS_HOST DATABRICKS_CLIENT_ID DATABRICKS_CLIENT_SECRET",
    "datarobot": "DATAROBOT_ENDPOINT",
    "fireworks": "FIREWORKS_AI_TOKEN",
    "friendliai": "FRIENDLI_TOKEN FRIENDLI_API_BASE",
    "gemini": "GOOGLE_API_KEY",
    "gradient": "GRADIENT_AI_AGENT_ENDPOINT",
    "huggingface": "HF_TOKEN HF_API_BASE",
    "meta": "LLAMA_API_KEY LLAMA_API_BASE",
    "mistral": "MISTRAL_AZURE_API_KEY MISTRAL_AZURE_API_BASE",
    "openrouter": "OR_API_KEY OR_SITE_URL OR_APP_NAME",
    "sagemaker": _AWS,
    "scaleway": "SCW_SECRET_KEY",
    "snowflake": "SNOWFLAKE_JWT",
    "tensormesh": "TENSORMESH_INFERENCE_API_KEY TENSORMESH_SERVERLESS_BASE_URL",
    "together": "TOGETHER_AI_TOKEN",
    "veniceai": "VENICE_AI_API_KEY",
    "vercel": "VERCEL_OIDC_TOKEN",
    "vertex": "VERTEXAI_PROJECT VERTEXAI_LOCATION VERTEX_PROJECT VERTEX_LOCATION",
    "vispark": "VISPARK_LAB_API_KEY VISPARK_LAB_API_BASE",
    "volcengine": "ARK_API_KEY ARK_API_BASE",
    "watsonx": """
        WATSONX_URL WATSONX_APIKEY WATSONX_TOKEN WATSONX_ZENAPIKEY WATSONX_IAM_URL WATSONX_PROJECT_ID WATSONX_REGION
        WATSONX_SPACE_ID WATSONX_DEPLOYMENT_SPACE_ID WX_URL WX_API_KEY WX_PROJECT_ID WX_REGION WX_SPACE_ID WML_URL
    """,
}
_AWS_LOGINS = {"AWS_ACCESS_KEY_ID", "AWS_BEARER_TOKEN_BEDROCK", "AWS_WEB_IDENTITY_TOKEN"}


def forwarded_variables(bench: Bench, models: Sequence[str], asked: Sequence[str]) -> dict[str, str]:
    require_exported("--env", asked)
    providers = _providers_of(bench, models)
    names = [*_ALWAYS.split(), *asked, *(name for each in providers for name in _read_by(each))]
    names += [name for provider in _USUAL_PROVIDERS for name in _named_after(provider)]
    variables = {name: os.environ[name] for name in names if name in os.environ}
    families = set(map(_family, providers))
    if families & {"bedrock", "sagemaker"} and not any(map(variables.get, _AWS_LOGINS)):
        raise ConfigError(
            "an orchestrator cannot use this machine's AWS profile. Export AWS_BEARER_TOKEN_BEDROCK, or keys that "
            'outlast the run: eval "$(aws configure export-credentials --format env)"'
        )
    if "vertex" in families:
        variables["VERTEXAI_CREDENTIALS"] = _google_credentials()
    revision = bench_revision(bench.directory)
    if revision.commit:
        variables["COMMIT_SHA"] = revision.commit + ("~!" if revision.dirty else "")
    return variables


def _providers_of(bench: Bench, models: Sequence[str]) -> set[str]:
    if os.environ.get("USE_LITELLM_PROXY", "").strip().lower() == "true":
        return {"litellm_proxy"}
    used = models or [*bench.models, *(model for each in bench.variants.values() for model in each)]
    return {provider_of(model.partition("#")[0]) for model in used}


def _family(provider: str) -> str:
    return provider.replace("-", "_").partition("_")[0]


def _read_by(provider: str) -> Iterable[str]:
    return [*_named_after(provider), *_OTHERS.get(_family(provider), "").split()]


def _named_after(provider: str) -> list[str]:
    """together_ai, for one, reads TOGETHER_AI_API_KEY, TOGETHERAI_API_KEY and TOGETHER_API_KEY."""
    whole = provider.replace("-", "_")
    spellings = (whole, whole.replace("_", ""), _family(provider), f"{_family(provider)}ai")
    return [f"{spelling.upper()}_{setting}" for spelling in spellings for setting in _SETTINGS]


def _google_credentials() -> str:
    """A path would mean nothing to the orchestrator, and litellm takes the file's text as well."""
    given = os.environ.get("VERTEXAI_CREDENTIALS") or os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
    if not given:
        raise ConfigError(
            "an orchestrator cannot use this machine's gcloud login. "
            "Set GOOGLE_APPLICATION_CREDENTIALS to the key file of a service account"
        )
    try:
        return given if given.lstrip().startswith("{") else Path(given).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        # The value may be a mangled key, so it is not shown.
        cause = error.strerror if isinstance(error, OSError) else "it is not text"
        raise ConfigError(
            f"the file that VERTEXAI_CREDENTIALS or GOOGLE_APPLICATION_CREDENTIALS names cannot be read: {cause}"
        ) from None


# The archives that a launch ships: this very harness, and the part of the bench that a run needs.


def pack_code(file: Path) -> Path:
    """It holds a distribution's record too, by which pytest finds the plugin where none is installed."""
    record = f"pytest_lemans-{pytest_lemans.__version__}.dist-info"
    texts = {
        "METADATA": f"Metadata-Version: 2.1\nName: pytest-lemans\nVersion: {pytest_lemans.__version__}\n",
        "entry_points.txt": "[pytest11]\nlemans = pytest_lemans.plugin\n",
    }
    with tarfile.open(file, "w:gz", compresslevel=6, dereference=True) as archive:
        for package in (pytest_lemans, miniswen):
            archive.add(package.__path__[0], package.__name__, filter=_unless_cache)
        for name, text in texts.items():
            entry = tarfile.TarInfo(f"{record}/{name}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return file


def pack_paths(file: Path, paths: Mapping[str, Path]) -> Path:
    with tarfile.open(file, "w:gz", compresslevel=6) as archive:
        for name, path in paths.items():
            archive.add(path.resolve(), name)
    return file


_HOST_CODE = ("conftest.py", "__init__.py")


def pack_bench(file: Path, bench: Bench, tasks: Sequence[Task], runs: Iterable[Path], overrides: Overrides) -> Path:
    """Returns the bench's folder in the archive: the top, unless the bench draws on folders outside its own."""
    home = bench.directory.resolve()
    needed = {path.resolve() for task in tasks for path in _needs(task)}
    sources = {home, *bench.source_directories, *needed}
    # A task that is its own bench must keep its folder's name.
    alone = any(task.directory == bench.directory for task in tasks)
    top = Path(os.path.commonpath([*sources, home.parent if alone else home]))
    others = {task.directory for task in bench.tasks} - {task.directory for task in tasks}
    left_out = {home / "runs", *(path.resolve() for path in runs), *(p.parent.resolve() / p.name for p in others)}
    left_out |= {path for folder in (home, *bench.source_directories) for path in _ignored_by_git(folder, needed)}
    left_out -= {home}
    # A repository in a task's or an image's folder is part of what the agent is given.
    own = needed - {home, *bench.source_directories}
    with tarfile.open(file, "w:gz", compresslevel=6, dereference=True) as archive:
        # What a task needs is walked by itself, since it may lie in a folder that is left out.
        for path in sorted({path for source in sources for path in _walk(source, left_out, source in own)}):
            name = str(path.relative_to(top))
            # The orchestrator holds the keys, and would not know that this code is a stranger's.
            if fetched_home(path) and path.name in _HOST_CODE and path not in needed and own.isdisjoint(path.parents):
                continue
            if path.is_symlink() and leaves_fetched(path, path.parent):
                continue
            if path.is_file() or (path.is_dir() and not path.is_symlink()):
                archive.add(path, name, recursive=False)
            elif path.is_dir() and path.resolve().is_relative_to(top):
                link = tarfile.TarInfo(name)
                link.type, link.linkname = tarfile.SYMTYPE, os.path.relpath(path.resolve(), path.parent)
                archive.addfile(link)
    _check_copy(file, home.relative_to(top), tasks, overrides)
    return home.relative_to(top)


def _unless_cache(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if entry.name.endswith("/__pycache__") else entry


def _needs(task: Task) -> Iterator[Path]:
    yield task.directory
    if task.environment.image and task.environment.image.dockerfile:
        yield task.environment.image.dockerfile.parent
    files = [*filter(None, [task.environment.source]), *task.environment.setup.files, *task.verifier.setup.files]
    files += [file for agent in (task.agent, *task.variants.values()) for file in (*agent.files, *agent.skills)]
    files += [file for step in task.steps for file in step.tests]
    yield from (file.source.parent.resolve() / file.source.name for file in files)


def _walk(path: Path, left_out: set[Path], with_git: bool) -> Iterator[Path]:
    yield path
    if path.is_dir() and not path.is_symlink():
        for child in path.iterdir():
            if child.name != "__pycache__" and (with_git or child.name != ".git") and child not in left_out:
                yield from _walk(child, left_out, with_git)


def _ignored_by_git(folder: Path, needed: set[Path]) -> list[Path]:
    """Without those that are part of a task: they count in its digest, and its grade may rest on them."""
    try:
        listing = run_git(folder, "ls-files", "-z", "-o", "-i", "--exclude-standard", "--directory").stdout
    except ConfigError:
        return []
    paths = (folder / os.fsdecode(name) for name in listing.split(b"\0") if name)
    return [path for path in paths if needed.isdisjoint((path, *path.parents))]


def _check_copy(file: Path, home: Path, tasks: Sequence[Task], overrides: Overrides) -> None:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-xzf", file, "-C", folder], check=True)
        try:
            copy = load_bench(folder / home, overrides)
        except ConfigError as error:
            raise ConfigError(
                f"the bench cannot be read once it is packed. Move what it lacks into its folder, and keep it out "
                f"of .gitignore:\n{error}"
            ) from error
    digests = {task.name: (task.task_digest, task.profile_digest) for task in copy.tasks}
    prices = {task.name: _prices(task) for task in copy.tasks}
    for task in tasks:
        if task.name not in digests:
            raise ConfigError(f"{task.directory} is missing once the bench is packed; keep it out of .gitignore")
        if prices[task.name] != _prices(task):
            raise ConfigError(
                "the fetched bench sets agent.prices, which an orchestrator would believe; "
                "name its tasks under `tasks` in a bench.yml of your own"
            )
        if digests[task.name] != (task.task_digest, task.profile_digest):
            warning = f"warning: {task.name} has other digests once packed, as some of its files are not shipped"
            print(printable(warning), file=sys.stderr)


def _prices(task: Task) -> list[object]:
    return [agent.prices for agent in (task.agent, *task.variants.values())]


# Starts an orchestrator for each assignment.

_HOUR = 3600
_TIME_TO_FETCH = 1800
"""How long a followed orchestrator waits for its launcher, which may have gone, before it stops itself."""
_START = (
    f"cd {layout.WORK} && PYTHONPATH={layout.CODE} python3 -P -m pytest_lemans.remote.orchestrator "
    f">>{layout.LOG} 2>&1; touch {layout.ENDED}"
)
_AWAIT_START = (
    f"for _ in $(seq 900); do test -e {layout.STARTED} && exit; test -e {layout.ENDED} && break; sleep 0.1; done; "
    f"test -e {layout.STARTED} || ! tail -c 2000 {layout.LOG}"
)


def launch_all(
    options: argparse.Namespace, bench: Bench, overrides: Overrides, assignments: Sequence[Assignment], at_once: int = 1
) -> int:
    with tempfile.TemporaryDirectory(prefix="lemans-remote-") as scratch:
        launcher = _Launcher(options, bench, overrides, assignments, Path(scratch))
        launcher.launch_all(at_once)
    if options.sync and launcher.launched:
        return pulling.follow(*launcher.launched[0], options)
    failures = launcher.failures
    if len(failures) < len(assignments):
        print("Watch with `lemans-remote status`, and fetch the trials with `lemans-remote pull-runs`.")
    if failures:
        heading = f"lemans-remote: {len(failures)} of {len(assignments)} launches failed:"
        print(printable("\n  ".join([heading, *failures])), file=sys.stderr)
    return int(bool(failures))


class _Launcher:
    def __init__(
        self,
        options: argparse.Namespace,
        bench: Bench,
        overrides: Overrides,
        assignments: Sequence[Assignment],
        scratch: Path,
    ) -> None:
        """Everything is packed first: a fault then launches nothing, and a later edit reaches no orchestrator."""
        self._options, self._bench, self._scratch = options, bench, scratch
        self.launched: list[tuple[Machine, str]] = []
        self.failures: list[str] = []
        self._waiting = deque(assignments)
        self._given_up = threading.Event()
        models = [model for assignment in assignments for model in assignment.models]
        self._variables = forwarded_variables(bench, models, [*options.env, *options.task_env])
        self._extensions = extensions(options)
        self._service = Service.connect()
        if not any(map(self._variables.get, ("DAYTONA_API_KEY", "DAYTONA_TOKEN", "DAYTONA_JWT_TOKEN"))):
            raise ConfigError("an orchestrator gets no .env file, and could start no sandbox: export DAYTONA_API_KEY")
        self._snapshot = require_snapshot(self._service, options)
        self._code = pack_code(scratch / "code.tar.gz")
        required = {Path(remote).name: file for remote, file in self._extensions.items()}
        self._required = pack_paths(scratch / "requires.tar.gz", required)
        runs = [options.runs_dir, *filter(None, [getattr(options, "retry_runs", None)])]
        self._benches: dict[tuple[str, ...], tuple[Path, Path]] = {}
        for assignment in assignments:
            if (names := _task_names(assignment)) not in self._benches:
                file = scratch / f"bench-{len(self._benches)}.tar.gz"
                self._benches[names] = file, pack_bench(file, bench, assignment.tasks, runs, overrides)
        self._volume = self._service.volume(layout.VOLUME, create=True)

    def launch_all(self, at_once: int) -> None:
        """This thread takes turns too. When it is interrupted, the others discard what they have half launched."""
        with ThreadPoolExecutor(at_once) as pool:
            others = [pool.submit(self._take_turns) for _ in range(min(at_once, len(self._waiting)) - 1)]
            try:
                self._take_turns()
                for other in others:
                    other.result()
            finally:
                self._given_up.set()

    def _take_turns(self) -> None:
        pause = 0.0
        while assignment := self._next(pause):
            pause, now = self._options.launch_interval, datetime.now(UTC)
            name = run_id(self._bench, assignment, now)
            try:
                machine = self._launch(name, now, assignment)
            except SandboxError as error:
                self.failures.append(f"{name}: {error}")
                continue
            self.launched.append((machine, name))
            print(f"launched {name} in sandbox {one_line(machine.id)}\n", end="", flush=True)
            for trial in assignment.retried:
                pulling.note_launch(self._options.retry_runs, trial, name)

    def _next(self, pause: float) -> Assignment | None:
        if self._waiting and not self._given_up.wait(pause):
            with suppress(IndexError):
                return self._waiting.popleft()
        return None

    def _require_wanted(self) -> None:
        if self._given_up.is_set():
            raise SandboxError("the launch was interrupted")

    def _report_wait(self, line: str) -> None:
        self._require_wanted()
        warn(line)

    def _launch(self, name: str, now: datetime, assignment: Assignment) -> Machine:
        started_at = f"{now:%Y-%m-%dT%H:%M:%SZ}"
        labels = {layout.RUN_ID_LABEL: name, layout.STATUS_LABEL: layout.RUNNING, layout.STARTED_AT_LABEL: started_at}
        assert self._volume is not None
        machine = self._service.create(
            self._snapshot,
            labels={layout.LABEL: "1", **labels},
            env=self._variables,
            network=Network(),
            ttl=self._options.timeout + _HOUR,
            auto_delete=60 if self._options.sync else 24 * 60,
            volumes={self._volume: layout.VAULT},
            progress=self._report_wait,
        )
        try:
            self._start(machine, self._order(name, started_at, machine, assignment), assignment)
        except BaseException:
            _discard(machine, name)
            raise
        return machine

    def _order(self, name: str, started_at: str, machine: Machine, assignment: Assignment) -> layout.Order:
        options = self._options
        ours = ["--bench=.", f"--runs-dir={layout.RUNS}", *(f"--require={remote}" for remote in self._extensions)]
        return layout.Order(
            manifest={
                "run_id": name,
                "bench": self._bench.directory.name,
                "tasks": _task_names(assignment) if assignment.names_tasks else [],
                "models": assignment.models,
                "args": "; ".join(shlex.join(command) for command in assignment.commands),
                "lemans_version": __version__,
                "snapshot": self._snapshot,
                "sandbox_id": machine.id,
                "started_at": started_at,
                "timeout_sec": options.timeout,
                "status": layout.RUNNING,
            },
            directory=str(layout.BENCH / self._benches[_task_names(assignment)][1]),
            commands=[[command, *ours, *arguments] for command, *arguments in assignment.commands],
            sources=[str(source.relative_to(options.runs_dir)) for source in assignment.sources],
            stop_after=None if options.keep else _TIME_TO_FETCH if options.sync else 0,
        )

    def _start(self, machine: Machine, order: layout.Order, assignment: Assignment) -> None:
        sources = dict(zip(order.sources, assignment.sources, strict=True))
        # The bench comes last, since an orchestrator without one counts as an orphan.
        archives = {layout.CODE: self._code}
        if self._extensions:
            archives[layout.REQUIRES] = self._required
        if sources:
            archives[layout.RUNS] = pack_paths(self._scratch / f"{order.manifest['run_id']}.tar.gz", sources)
        archives[layout.BENCH] = self._benches[_task_names(assignment)][0]
        folder = f"{layout.VAULT}/{order.manifest['run_id']}"
        run_checked(machine, f"mkdir -p {layout.WORK} {folder}", "make the run's folders")
        for target, archive in archives.items():
            remote = f"{layout.WORK}/{archive.name}"
            machine.put(archive, remote)
            run_checked(machine, f"mkdir -p {target} && tar -xzmof {remote} -C {target}", f"unpack {archive.name}")
        for remote, content in {layout.ORDER: asdict(order), f"{folder}/{layout.MANIFEST}": order.manifest}.items():
            machine.put(io.BytesIO(json.dumps(content, indent=2).encode()), remote)
        self._require_wanted()
        machine.start_detached(_START)
        run_checked(machine, _AWAIT_START, "start the orchestrator")


def _task_names(assignment: Assignment) -> tuple[str, ...]:
    return tuple(task.name for task in assignment.tasks)


def _discard(machine: Machine, name: str) -> None:
    """A manifest left behind would show a run that never ends."""
    try:
        machine.run_once(f"test -e {layout.STARTED} || rm -rf {layout.VAULT}/{name}", 30)
    except SandboxError as error:
        warn(f"{name} may be left in the vault: {error}")
    finally:
        try:
            machine.delete()
        except SandboxError as error:
            warn(f"sandbox {machine.id} is left to expire: {error}")
