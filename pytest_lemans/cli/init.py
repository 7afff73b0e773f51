"""Create a bench with two example tasks."""

import argparse
import os
import shlex
from contextlib import ExitStack, suppress
from pathlib import Path

from pytest_lemans.errors import ConfigError, LemansError
from pytest_lemans.text import one_line, printable

_TEMPLATES = Path(__file__).with_name("templates")
# Under their real names, pytest and the linters would take the templates for code, and the plugin for a bench.
_SUFFIX = ".template"
_WORDS = {
    "python": {
        "language": "Python",
        "extension": "py",
        "interpreter": "python3",
        "package_hosts": "pypi.org, files.pythonhosted.org",
    },
    "ruby": {
        "language": "Ruby",
        "extension": "rb",
        "interpreter": "ruby",
        "package_hosts": "rubygems.org, index.rubygems.org",
    },
}
_PROBES = {"python": "git --version && python3 --version", "ruby": "git --version && ruby -e 'require \"minitest\"'"}


def declare(parser: argparse.ArgumentParser) -> None:
    parser.description = f"{__doc__}\n\nIf any of its files exists already, nothing is written."
    parser.epilog = "examples:\n  lemans init my-bench\n  lemans init --ruby --backend docker"
    parser.add_argument("directory", nargs="?", type=Path, default=Path(), metavar="DIR", help="where (default: here)")
    parser.add_argument("--ruby", action="store_true", help="Ruby and Minitest, in place of Python and pytest")
    parser.add_argument(
        "--backend", metavar="NAME", help="the backend in bench.yml (default: local if it works here, else docker)"
    )


def run(options: argparse.Namespace) -> int:
    from pytest_lemans.sandboxes.registry import builtin_backends

    directory: Path = options.directory
    flavour = "ruby" if options.ruby else "python"
    backends = sorted(builtin_backends())
    if options.backend is not None and options.backend not in backends:
        raise ConfigError(f"unknown backend {options.backend!r}; give --backend one of: {', '.join(backends)}")
    templates = {directory / name: text for name, text in _templates(flavour).items()}
    _require_room(directory, list(templates))

    obstacle = None if options.backend else _obstacle_to_local(flavour)
    backend = options.backend or ("docker" if obstacle else "local")
    words = {**_WORDS[flavour], "backend": backend}
    _write_all({path: _filled(text, words) for path, text in templates.items()})

    for path in templates:
        print(f"created {printable(str(path))}")
    print(f"\nThe backend is {backend}" + (f", since local does not work here: {obstacle}" if obstacle else "."))
    # The leading ./ keeps a name that starts with a dash from being read as a flag.
    enter = "" if directory.samefile(".") else f"cd {shlex.quote(os.path.join('.', directory))} && "
    print(f"Prove the bench with its own solutions, at no cost:\n\n  {printable(enter)}lemans run --agent oracle")
    return 0


def _templates(flavour: str) -> dict[str, str]:
    found = {
        str(path.relative_to(folder)).removesuffix(_SUFFIX): path.read_text(encoding="utf-8")
        for folder in (_TEMPLATES / "common", _TEMPLATES / flavour)
        for path in folder.rglob(f"*{_SUFFIX}")
    }
    return dict(sorted(found.items()))


def _filled(text: str, words: dict[str, str]) -> str:
    for name, word in words.items():
        text = text.replace("{{" + name + "}}", word)
    return text


def _require_room(directory: Path, files: list[Path]) -> None:
    from pytest_lemans.bench.locate import BENCH_FILES

    # A bench.yaml would win over the new bench.yml.
    taken = {path for path in (*files, *(directory / name for name in BENCH_FILES)) if os.path.lexists(path)}
    folders = {folder for path in files for folder in path.parents}
    taken |= {folder for folder in folders if os.path.lexists(folder) and not os.path.isdir(folder)}
    if taken:
        listing = "".join(f"  {path}\n" for path in sorted(taken))
        raise ConfigError(
            f"nothing was written, because these are in the way:\n{listing}"
            "Move them, or name a new folder: lemans init DIR"
        )


def _obstacle_to_local(flavour: str) -> str | None:
    """Only a real sandbox shows whether bubblewrap runs, and whether it sees the programs that the tasks need."""
    from pytest_lemans.bench.task import EnvironmentSettings, Network
    from pytest_lemans.sandboxes.labels import sandbox_labels
    from pytest_lemans.sandboxes.local.backend import LocalBackend
    from pytest_lemans.sandboxes.protocol import SandboxSpec

    environment = EnvironmentSettings("local", None, network=Network("none"))
    try:
        sandbox = LocalBackend().start(SandboxSpec(environment, sandbox_labels(task="init", trial="init", run="init")))
        try:
            probe = sandbox.exec(f"{{ {_PROBES[flavour]}; }} >/dev/null", timeout=60)
        finally:
            sandbox.stop()
    except LemansError as error:
        return one_line(str(error), 300)
    return None if probe.exit_code == 0 else one_line(f"`{_PROBES[flavour]}` failed: {probe.output}", 300)


def _write_all(files: dict[Path, str]) -> None:
    """All or none, since half a bench would be in the way of the next try."""
    with ExitStack() as undo:
        for path, text in files.items():
            try:
                for folder in reversed(path.parents):
                    if not folder.is_dir():
                        folder.mkdir()
                        undo.callback(_remove, folder)
                with open(path, "x", encoding="utf-8", newline="\n") as file:
                    undo.callback(_remove, path)
                    file.write(text)
            except OSError as error:
                raise ConfigError(
                    f"cannot create {path}: {error.strerror}. Nothing was written; name a folder that you can write to."
                ) from None
        undo.pop_all()


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.rmdir() if path.is_dir() else path.unlink()
