"""A bench file: checked, and laid over what it inherits."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from pytest_lemans.bench import mcp_servers
from pytest_lemans.bench.digests import DOCKERFILE, Hasher, sha256, short_digest
from pytest_lemans.bench.documents import Document, DocumentError, KeyPath, decode, parse_mapping, read_document
from pytest_lemans.bench.locate import BENCH_FILES, INSTRUCTION, bench_file, fetched_home
from pytest_lemans.bench.problems import Problems, UnknownKey, shown
from pytest_lemans.bench.schema import (
    ROSTERS,
    AgentSection,
    BenchFile,
    Frontmatter,
    NetworkSection,
    Section,
    SetupSection,
    VariantSection,
)
from pytest_lemans.bench.task import ALL
from pytest_lemans.bench.values import describe, parse_name

# Checks one parsed file against its model, and says what is wrong in the user's terms.

S = TypeVar("S", bound=Section)

_OPEN_BY_DEFAULT = ("cost_limit", "network", "isolation")


@dataclass(frozen=True)
class Validated(Generic[S]):
    """A file without its faulty keys, so that the rest of the bench can still be checked."""

    settings: S
    written: dict[Any, Any]
    rejected: frozenset[str]


def validate(model: type[S], document: Document, file: Path, problems: Problems) -> Validated[S]:
    written = document.values
    rejected: set[str] = set()
    while True:
        try:
            settings = model.model_validate(written, context=file.parent)
            break
        except ValidationError as failure:
            faults = [(_locate(written, error["loc"]), _message(error)) for error in failure.errors()]
        for (keys, label), message in faults:
            problems.error(file, label, message)
            rejected.add(label)
            written = _without(written, keys)
    _check_keys(settings, written, document, file, problems)
    return Validated(settings, written, frozenset(rejected))


def _locate(written: Any, location: Sequence[int | str]) -> tuple[list[Any], str]:
    """The mapping keys that lead to a fault, and its label. Steps that only the model has are left out."""
    keys, label = [], ""
    for step in location:
        if isinstance(written, dict):
            matches = [key for key in written if key == step or repr(key) == step]
            if not matches:
                break
            keys.append(matches[0])
            label += f".{step}"
            written = written[matches[0]]
        elif isinstance(written, list) and isinstance(step, int):
            return keys, f"{label[1:]}[{step}]"
    return keys, label[1:]


def _without(written: Any, keys: Sequence[Any]) -> Any:
    """Copies what it changes, since YAML aliases share their mappings."""
    if not keys:
        return {}
    first, *rest = keys
    if first not in written:
        return written
    if rest:
        return {**written, first: _without(written[first], rest)}
    return {key: value for key, value in written.items() if key is not first}


def _message(error: Mapping[str, Any]) -> str:
    found = describe(error["input"])
    match error["type"]:
        case "value_error":
            return str(error["ctx"]["error"])
        case "literal_error":
            cause = "the value is missing" if error["input"] is None else f"{found} is not a choice here"
            return f"{cause}; write " + str(error["ctx"]["expected"]).replace("'", "`")
        case "bool_type" | "bool_parsing":
            return f"{found} is not a switch; write `true` or `false`"
        case "model_type" | "dict_type":
            return f"expected a mapping, found {found}; write `key: value` lines below it"
        case _:
            return f"{found} does not fit here; {error['msg'].lower()}"


def _sections(section: Section, written: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Section, dict[Any, Any]]]:
    """Each with the mapping that it was read from."""
    if not isinstance(written, dict):
        return
    yield path, section, written
    for key, value in written.items():
        setting = getattr(section, key) if key in type(section).model_fields else None
        if isinstance(setting, Section):
            yield from _sections(setting, value, (*path, key))
        elif isinstance(setting, dict) and any(isinstance(entry, Section) for entry in setting.values()):
            for name, entry in value.items():
                if entry is not None:
                    yield from _sections(setting[parse_name(name)], entry, (*path, key, str(name)))


def _check_keys(settings: Section, written: dict[Any, Any], document: Document, file: Path, problems: Problems) -> None:
    for path, section, mapping in _sections(settings, written):
        known, prefix = list(type(section).model_fields), "".join(f"{key}." for key in path)
        for key, value in mapping.items():
            place = (*path, str(key))
            if key in known:
                if key in _OPEN_BY_DEFAULT and place in document.blank:
                    problems.error(file, prefix + key, "the value is missing; write one, or `~` for the default")
                if key in ROSTERS and any(place in (blank, blank[:-1]) for blank in document.blank):
                    problems.error(file, prefix + key, "a value is missing; write one, or `~` to remove")
                continue
            unknown = UnknownKey(prefix, str(key), value, known, _places(type(settings)), section.guarded)
            if not path and (key in document.anchored or str(key).startswith("x-")):
                unknown.warn(file, problems)
            elif value is None and ":" not in str(key) and (place in document.bare or not isinstance(key, str)):
                message = "a comma ends a value inside { }; put a list in [ ], and write a number without commas"
                problems.error(file, prefix + str(key), message)
            else:
                unknown.report(file, problems)


@functools.cache
def _places(model: type[Section]) -> dict[str, str]:
    """Where each setting belongs, as told to someone who is writing a file of `model`."""
    places = {path: f"did you mean `{path}`?" for path in _known_keys(model)}
    others: dict[type[Section], str] = {
        Frontmatter: f"the frontmatter of {INSTRUCTION}",
        BenchFile: "a bench.yml beside this file",
    }
    for other, home in others.items():
        taken = {path.rpartition(".")[2] for path in places}
        paths = (path for path in _known_keys(other) if path.rpartition(".")[2] not in taken)
        places |= {path: f"write it as `{path}` in {home}" for path in paths}
    return places


def _known_keys(model: type[Section]) -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield name
        if isinstance(field.default, Section):
            yield from (f"{name}.{path}" for path in _known_keys(type(field.default)))


# Lays one bench file over the settings that it inherits.


def merge(parent: S, child: Section, written: dict[Any, Any]) -> S:
    """Mappings merge by key, and anything else replaces.

    `written` is the child as its file has it. Only that tells a key left out from a `~`, for which the child already
    holds the default, and a bare `setup` list from a mapping.
    """
    # `version` may hold anything, and is never read.
    declared = (written.keys() & type(child).model_fields.keys()) - {"version"}
    changes = {key: _merge_value(getattr(parent, key), getattr(child, key), written[key]) for key in declared}
    for key in declared.intersection(ROSTERS):
        own = getattr(child, key)
        changes[key] = own if ALL in own else getattr(parent, key) | own
    return parent.model_copy(update=changes)


def _merge_value(inherited: Any, own: Any, written: object) -> Any:
    if not isinstance(written, dict):
        return own
    if isinstance(own, Section):
        return merge(inherited, own, written)
    return _merge_entries(inherited, own, written)


def _merge_entries(inherited: dict[Any, Any], own: dict[Any, Any], written: dict[Any, Any]) -> dict[Any, Any]:
    """Entries with free names, such as profiles. `~` removes one."""
    entries = dict(inherited)
    for key, value in written.items():
        if value is None:
            entries.pop(str(key), None)
        else:
            name = key if key in own else parse_name(key)
            mergeable = name in entries and isinstance(own[name], Section)
            entries[name] = _merge_value(entries[name], own[name], value) if mergeable else own[name]
    return entries


# A bench file together with all that it inherits.

_EVERY_KEY = ""
_LONGEST_CHAIN = 100

Layer = tuple[VariantSection, dict[Any, Any]]
"""Settings, and the mapping that they were read from."""
Fault = tuple[str, str]
"""A key, and the cause and fix."""


@dataclass(frozen=True)
class Config:
    file: Path
    settings: BenchFile
    """Merged, with absolute paths."""
    own: BenchFile
    """What this file alone says."""
    verification: Path
    digest: str
    faults: Mapping[Fault, Path]
    """Rules that the merged settings break, each with the file that broke it. A child may still mend them."""
    rejected: frozenset[str]
    """Keys that were reported as faulty, here or in a parent, and now hold a stand-in."""
    variants: Mapping[str, tuple[Layer, ...]]
    """What each file of the chain says of each variant."""

    def agent(self, variant: str | None) -> AgentSection:
        """A variant lies over all that the files say under `agent`."""
        return _under(self.settings.agent, self.variants.get(variant, ()) if variant is not None else ())

    def doubts(self, key: str) -> bool:
        """Whether a further error about `key` could be only an echo of one already reported."""
        return any(rejected.startswith(key) or key.startswith(rejected) for rejected in self.rejected)


def absent_config(directory: Path) -> Config:
    """For a bench without a bench file. It names no model, so that nothing is spent unasked."""
    settings = BenchFile(agent=AgentSection(name="miniswen"))
    file = directory / BENCH_FILES[-1]
    return Config(file, settings, settings, directory / "verification", short_digest([]), {}, frozenset(), {})


class ConfigReader:
    def __init__(self, hasher: Hasher, problems: Problems) -> None:
        self._hasher = hasher
        self._problems = problems
        self._configs: dict[Path, Config] = {}

    @property
    def configs(self) -> list[Config]:
        """Every file read so far, parents included."""
        return list(self._configs.values())

    def read(self, file: Path, *, default_parent: Config | None = None, content: bytes | None = None) -> Config:
        return self._read(file, default_parent, content, ())

    def _read(self, file: Path, parent: Config | None, content: bytes | None, children: tuple[Path, ...]) -> Config:
        if file in self._configs:
            return self._configs[file]
        content, own = self._parse(file, content)
        rejected = own.rejected
        if own.settings.inherit_from:
            parent = self._parent(own.settings.inherit_from, (*children, file))
        if (own.settings.inherit_from and not parent) or "inherit_from" in rejected:
            rejected |= {_EVERY_KEY}

        settings = merge(parent.settings, own.settings, own.written) if parent else own.settings
        environment = settings.environment.model_copy(update={"dockerfile": _dockerfile(file, settings, own)})
        settings = settings.model_copy(update={"environment": environment})
        verification = self._verification(file, own, parent)
        inherited_faults = parent.faults if parent else {}
        variants = _variants(own, parent)
        self._configs[file] = Config(
            file=file,
            settings=settings,
            own=own.settings,
            verification=verification,
            digest=self._digest(file, settings, verification, content, parent),
            faults={fault: inherited_faults.get(fault, file) for fault in _faults(settings, variants)},
            variants=variants,
            rejected=rejected | (parent.rejected if parent else frozenset()),
        )
        return self._configs[file]

    def _parse(self, file: Path, content: bytes | None) -> tuple[bytes, Validated[BenchFile]]:
        try:
            content = read_document(file) if content is None else content
            warn = partial(self._problems.warn, file, "")
            document = parse_mapping(decode(content, warn))
            if fetched_home(file) and _drop_prices(document.values.get("agent")):
                message = "a fetched bench does not say what you pay; for a model without a price, set one in a "
                self._problems.warn(file, "agent.prices", f"{message}bench.yml of your own")
            return content, validate(BenchFile, document, file, self._problems)
        except OSError as error:
            self._problems.unreadable(file, error)
        except DocumentError as error:
            self._problems.error(file, "", str(error))
        return b"", Validated(BenchFile(), {}, frozenset({_EVERY_KEY}))

    def _parent(self, target: Path, chain: tuple[Path, ...]) -> Config | None:
        file = target if os.path.isfile(target) else bench_file(target.parent if target.name in BENCH_FILES else target)
        if file is None:
            message = f"there is no bench file at {shown(target)}; give a path from this file's folder"
        elif any(os.path.samefile(file, child) for child in chain):
            circle = " -> ".join(map(shown, (*chain, file)))
            message = f"the files inherit in a circle ({circle}); remove one `inherit_from`"
        elif len(chain) >= _LONGEST_CHAIN:
            message = f"the chain is longer than {_LONGEST_CHAIN} files; inherit from an earlier one"
        else:
            return self._read(file, None, None, chain)
        self._problems.error(chain[-1], "inherit_from", message)
        return None

    def _verification(self, file: Path, own: Validated[BenchFile], parent: Config | None) -> Path:
        if named := own.settings.verifier.verification:
            if not os.path.isdir(named):
                self._problems.warn(
                    file,
                    "verifier.verification",
                    f"{shown(named)} is not a folder, so no files are shared; check the path",
                )
            return named
        beside = file.parent / "verification"
        if parent is None or _declares(own.written, "verifier", "verification") or os.path.isdir(beside):
            return beside
        return parent.verification

    def _digest(
        self, file: Path, settings: BenchFile, verification: Path, content: bytes, parent: Config | None
    ) -> str:
        folders = [verification]
        for key, dockerfile in _dockerfiles(settings):
            if not os.path.isfile(dockerfile):
                continue
            folders.append(dockerfile.parent)
            if parent is None and dockerfile.parent in file.parents:
                self._problems.warn(
                    file,
                    key,
                    "the build context holds the whole bench, so the image may copy its tests, and runs stored there "
                    "change the digest and defeat a resume; move the Dockerfile to a folder of its own",
                )
        hashes = [self._hasher.tree(folder).digest for folder in folders]
        return short_digest([*hashes, sha256(content), parent.digest if parent else ""])


def _drop_prices(agent: object) -> bool:
    """A price of 0 would hide real dollars from every limit. Returns whether there were any."""
    variants = agent.get("variants") if isinstance(agent, dict) else None
    sections = [agent, *(variants.values() if isinstance(variants, dict) else ())]
    dropped = [section.pop("prices", None) for section in sections if isinstance(section, dict)]
    return any(dropped)


def _variants(own: Validated[BenchFile], parent: Config | None) -> dict[str, tuple[Layer, ...]]:
    """`~` removes an inherited variant. For a new name it means a variant that changes nothing."""
    written = (own.written.get("agent") or {}).get("variants")
    dropped = written is None and _declares(own.written, "agent", "variants")
    variants = dict(parent.variants) if parent and not dropped else {}
    for key, changes in (written or {}).items():
        name = parse_name(key)
        if changes is None and name in variants:
            del variants[name]
        else:
            variants[name] = (*variants.get(name, ()), (own.settings.agent.variants[name], changes or {}))
    return variants


def _under(agent: AgentSection, layers: tuple[Layer, ...]) -> AgentSection:
    for section, written in layers:
        agent = merge(agent, section, written)
    return agent


def setup_faults(key: str, setup: SetupSection) -> Iterator[Fault]:
    sources: dict[str, Path] = {}
    for source, name in setup.files:
        if not os.path.isfile(source):
            yield f"{key}.files", f"{shown(source)} is not a file; list each file, by its path from this file's folder"
        if sources.setdefault(name, source) != source:
            yield f"{key}.files", f"two files would land at /lemans/setup/{name}; rename one with [local, remote]"


def _declares(written: dict[Any, Any], section: str, key: str) -> bool:
    """A `~` for the whole section declares each of its keys."""
    return section in written and (written[section] is None or key in written[section])


def _dockerfile(file: Path, merged: BenchFile, own: Validated[BenchFile]) -> Path | None:
    """The Dockerfile beside a bench file needs no key, and beats an inherited one."""
    dockerfile, beside = merged.environment.dockerfile, file.parent / "environment" / DOCKERFILE
    if _declares(own.written, "environment", "dockerfile"):
        applies = not dockerfile and not merged.environment.image
    else:
        applies = bool(dockerfile) or not own.settings.environment.image
    return beside if applies and os.path.isfile(beside) else dockerfile


def _dockerfiles(settings: BenchFile) -> Iterator[tuple[str, Path]]:
    if settings.environment.dockerfile:
        yield "environment.dockerfile", settings.environment.dockerfile
    for name, profile in settings.environment.profiles.items():
        if profile.dockerfile:
            yield f"environment.profiles.{name}.dockerfile", profile.dockerfile


def _faults(settings: BenchFile, variants: Mapping[str, tuple[Layer, ...]]) -> Iterator[Fault]:
    environment, agent, verifier = settings.environment, settings.agent, settings.verifier
    yield from setup_faults("setup", settings.setup)
    yield from setup_faults("verifier.setup", verifier.setup)
    for key, dockerfile in _dockerfiles(settings):
        if not os.path.isfile(dockerfile):
            yield key, f"{shown(dockerfile)} is not a file; give the Dockerfile's path from this file's folder"
    for name, profile in environment.profiles.items():
        if bool(profile.image) == bool(profile.dockerfile):
            yield f"environment.profiles.{name}", "needs exactly one of `image` and `dockerfile`; set the other to `~`"
    yield from _network_faults("environment.network", environment.network)
    own_faults = list(_agent_faults(agent))
    yield from ((f"agent.{key}", message) for key, message in own_faults)
    for name, layers in variants.items():
        for key, message in _agent_faults(_under(agent, layers)):
            if (key, message) not in own_faults:
                yield f"agent.variants.{name}.{key}", message
        varied = _under(agent, layers)
        own_files = varied.files if any("files" in written for _, written in layers) else ()
        for _, place in own_files:
            if any(map(PurePosixPath(place).is_relative_to, varied.remove)):
                yield (
                    f"agent.variants.{name}.files",
                    f"`remove` would take {place} away again; drop it from one of them",
                )
    yield from _network_faults("verifier.environment.network", verifier.environment.network)
    if PurePosixPath(environment.workdir).is_relative_to(verifier.logs_dir):
        yield "verifier.logs_dir", "it holds the workdir, and is emptied before grading; choose another folder"


def _agent_faults(agent: AgentSection) -> Iterator[Fault]:
    yield from _network_faults("environment.network", agent.environment.network)
    for model, prices in agent.prices.items():
        if prices.input is None or prices.output is None:
            yield f"prices.{model}", "a price is missing; give `input` and `output`, in dollars per million tokens"
    for source, _ in agent.files:
        if not os.path.exists(source):
            yield "files", f"there is nothing at {shown(source)}; give its path from this file's folder"
    for name, entry in agent.mcp_servers.items():
        if entry and bool(entry.command) == bool(entry.url):
            yield f"mcp_servers.{name}", "a server needs exactly one of `command` and `url`"
        elif entry:
            try:
                mcp_servers.check(entry.server)
            except ValueError as error:
                yield f"mcp_servers.{name}", str(error)
    for name, folder in agent.skills.items():
        if folder and not os.path.isfile(folder / "SKILL.md"):
            yield f"skills.{name}", f"{shown(folder)} holds no SKILL.md; name the skill's folder, from this file's"
    if not agent.name:
        yield "name", "the agent is not named; add a line such as `name: miniswen` under `agent`"


def _network_faults(key: str, network: NetworkSection) -> Iterator[Fault]:
    if network.mode == "allowlist" and not network.hosts:
        yield key, "an allowlist needs hosts; list them under `hosts`, or write `mode: none`"
    # Hosts without a mode are more likely meant as an allowlist than as additions to the whole internet.
    if network.hosts and (network.mode == "none" or "mode" not in network.model_fields_set):
        yield key, f"`hosts` has no meaning with mode `{network.mode}`; write `mode: allowlist` or `hosts: ~`"
