"""Waits for a health check to pass, counting failures as Docker does."""

import time

from pytest_lemans.bench.task import Healthcheck
from pytest_lemans.sandboxes.commands import CommandError
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.text import one_line, tail


def await_health(sandbox: Sandbox, check: Healthcheck, workdir: str) -> None:
    """A try that begins within the start period may fail freely. After it, `retries` failures raise `CommandError`."""
    started = time.monotonic()
    failures = 0
    while True:
        starting = time.monotonic() - started < check.start_period
        ran = sandbox.exec(check.command, timeout=check.timeout, cwd=workdir)
        if ran.exit_code == 0:
            return
        failures += not starting
        if failures >= max(check.retries, 1):
            ending = f"timed out after {check.timeout:g} s" if ran.timed_out else f"exited with status {ran.exit_code}"
            summary = f"the health check `{one_line(check.command)}` failed {failures} time(s), and last {ending}"
            raise CommandError(f"{summary}\n{tail(ran.output)}".strip())
        time.sleep(check.start_interval if starting else check.interval)
