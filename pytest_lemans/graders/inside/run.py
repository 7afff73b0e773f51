"""`lemans-run`: one confined command, with its input, output and exit status passed on."""

from __future__ import annotations

import argparse
import subprocess
import sys

from .submission import Submission, SubmissionError

TIMED_OUT, UNCONFINED, NOT_STARTED = 124, 125, 127


def main(arguments: list[str], search_path: str) -> int:
    parser = argparse.ArgumentParser(prog="lemans-run")
    parser.add_argument("--timeout", type=float, metavar="SECONDS")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args(arguments)
    feed = b"" if sys.stdin is None or sys.stdin.isatty() else sys.stdin.buffer.read()
    submission = Submission(search_path, _give_up)
    try:
        done = submission.run([options.program, *options.arguments], input=feed, timeout=options.timeout)
    except subprocess.TimeoutExpired as late:
        return _pass_on(TIMED_OUT, str(late.output), str(late.stderr))
    except SubmissionError as error:
        return _pass_on(NOT_STARTED, "", f"lemans-run: {error}\n")
    finally:
        submission._close()
    return _pass_on(done.returncode, done.stdout, done.stderr)


def _pass_on(status: int, output: str, errors: str) -> int:
    sys.stdout.buffer.write(output.encode())
    sys.stderr.buffer.write(errors.encode())
    return status


def _give_up(message: str) -> None:
    sys.exit(_pass_on(UNCONFINED, "", f"lemans-run: {message}\n"))
