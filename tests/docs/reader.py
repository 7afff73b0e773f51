"""A reader at a terminal, who types the manual's commands and compares what they print with what it shows."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr
from glob import glob
from pathlib import Path

from pytest_lemans.cli.main import main as lemans
from tests.support.benches import write_files
from tests.support.provider import borrow_shared_gateway, shared_provider

GIT_SETTINGS = "[user]\nname = A\nemail = a@example.com\n[init]\ndefaultBranch = main\n"
UNSTABLE = {
    r"__\w{7}\b": "__ID",
    r"\b(\d+m )?\d+(\.\d+)?s\b": "TIME",
    r"\d+ at a time": "N at a time",
    r"[ \t]+": " ",
}


class Reader:
    """`lemans` runs in this process and with the shared gateway, which spares each command seconds of starting."""

    def __init__(self, folder, monkeypatch, capfd):
        self._monkeypatch, self._capfd = monkeypatch, capfd
        self.home = folder / "home"
        write_files(self.home, {".gitconfig": GIT_SETTINGS})
        borrow_shared_gateway(monkeypatch)
        variables = shared_provider().environment | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.home),
            "XDG_CACHE_HOME": str(self.home / ".cache"),
            "GIT_CONFIG_GLOBAL": str(self.home / ".gitconfig"),
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(self.home)

    def type(self, line):
        """Returns what the line printed. It must exit 0, or as its comment says."""
        self._capfd.readouterr()
        with self._one_stream():
            status = self._run(line)
        printed = self._capfd.readouterr().out
        stated = re.search(r"# exits (\d+)", line)
        assert status == (int(stated[1]) if stated else 0), f"{line}\n{printed}"
        return printed

    @contextmanager
    def _one_stream(self):
        """As on a terminal, errors and output keep their order."""
        errors = os.dup(2)
        os.dup2(1, 2)
        try:
            with redirect_stderr(sys.stdout):
                yield
        finally:
            os.dup2(errors, 2)
            os.close(errors)

    def _run(self, line):
        match [os.path.expandvars(word) for word in shlex.split(line, comments=True)]:
            case ["cd", folder]:
                os.chdir(folder)
            case ["export", setting]:
                name, _, value = setting.partition("=")
                # `...` stands for the reader's own key, and the scripted provider's is set.
                self._monkeypatch.setenv(name, os.environ[name] if value == "..." else value)
            case ["lemans", *arguments] if not re.search(r"[|&;<>]", line):
                return lemans([name for word in arguments for name in (glob(word) if "*" in word else [word])])
            case _:
                return subprocess.run(["bash", "-o", "pipefail", "-c", line], stdin=subprocess.DEVNULL).returncode
        return 0

    def commit(self, repository, message, files):
        """At a fixed time, so that the commit's hash is the same in every run."""
        write_files(self.home / repository, files)
        when = dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), "2025-07-01T12:00:00Z")
        command = f"git init -q && git add -A && git commit -qm {shlex.quote(message)}"
        subprocess.run(command, shell=True, cwd=self.home / repository, env=os.environ | when, check=True)

    def follow(self, page):
        """Saves each named file and types each command. Output that comes after commands is theirs."""
        printed = None
        for block in page.blocks:
            if block.file:
                Path(block.file).write_text(block.text)
            elif block.kind == "output" and printed is not None:
                assert_shows(block, printed)
            printed = "".join(map(self.type, block.lines)) if block.kind == "shell" else None


def assert_shows(block, printed):
    """A line of `...` stands for any lines."""
    shown = "".join(r"(.*\n)*?" if line == "...\n" else re.escape(line) for line in _stable(block.text))
    assert re.fullmatch(shown, "".join(_stable(printed))), f"{block.place} does not show this:\n{printed}"


def _stable(text):
    for pattern, replacement in UNSTABLE.items():
        text = re.sub(pattern, replacement, text)
    return [f"{line.strip()}\n" for line in text.splitlines() if line.strip()]
