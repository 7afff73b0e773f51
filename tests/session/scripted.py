"""An extension for the session's tests. Its agent does as the task's instruction says, one word a try."""

import fcntl
import logging
import os
import signal
import sys
import time
from pathlib import Path

from pytest_lemans.agents.protocol import Agent, AgentResponse
from pytest_lemans.errors import ConfigError
from pytest_lemans.results.ledger import LEDGER, Spend, append_spend
from pytest_lemans.results.model import Usage
from pytest_lemans.sandboxes import builtin_backends
from pytest_lemans.sandboxes.local.backend import LocalBackend


def count(name):
    """How often this was counted before, in any process."""
    with open(f"{name}.count", "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        before = file.seek(0, os.SEEK_END)
        file.write(".")
    return before


class Scripted(Agent):
    def __init__(self, settings, model):
        pass

    def check(self, task):
        count(f"checked-{task.name}")

    def run(self, context):
        tries = context.step.instruction.split()
        outcome = AgentResponse()
        for action in tries[min(count(context.task.name), len(tries) - 1)].split("+"):
            verb, _, argument = action.partition(":")
            outcome = getattr(self, verb)(context, argument) or outcome
        return outcome

    def solve(self, context, _):
        context.sandbox.exec("echo hello > /app/greeting.txt")

    def idle(self, context, _):
        pass

    def fail(self, context, _):
        return AgentResponse("agent_error", "the provider is down")

    def note(self, context, _):
        return AgentResponse(notes={"ran_on": "the host"})

    def refuse(self, context, _):
        raise ConfigError("the key was refused")

    def crash(self, context, _):
        os.kill(os.getpid(), signal.SIGKILL)

    def ctrl_c(self, context, _):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(120)

    def spend(self, context, dollars):
        [directory] = Path("runs").glob(f"*/{context.session_id}")
        spend = Spend(
            step=1,
            input_tokens=9,
            output_tokens=1,
            cost_usd=float(dollars),
        )
        append_spend(directory / LEDGER, spend)

    def bill(self, context, dollars):
        return AgentResponse(usage=Usage(steps=1, cost_usd=float(dollars) if dollars else None))

    def touch(self, context, name):
        Path(name).touch()

    def wait(self, context, name):
        deadline = time.monotonic() + 120
        while not Path(name).exists():
            assert time.monotonic() < deadline, f"{name} never appeared"
            time.sleep(0.02)

    def say(self, context, word):
        print(f"printed {word}")
        print(f"complained {word}", file=sys.stderr)
        logging.getLogger("agent").warning("logged %s", word)

    def exit(self, context, _):
        sys.exit(3)

    def sh(self, context, name):
        context.sandbox.exec(Path(name).read_text(), timeout=600)

    def hang(self, context, _):
        context.sandbox.exec("sleep 600", timeout=600)


class Counting(LocalBackend):
    def start(self, spec):
        count("sandboxes")
        return super().start(spec)


def interrupted_while_stopping(backend):
    class Slow(backend):
        def start(self, spec):
            sandbox = super().start(spec)

            def stop():
                count("stops")
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(120)

            sandbox.stop = stop
            return sandbox

    return Slow


def pytest_lemans_agents():
    return {"scripted": Scripted}


def pytest_lemans_backends():
    slow = {f"slow-{name}": interrupted_while_stopping(backend) for name, backend in builtin_backends().items()}
    return {"counting": Counting, **slow}
