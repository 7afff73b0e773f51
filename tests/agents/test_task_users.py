"""An installed agent as a task's own user, on Docker, in an image without git whose workdir is /."""

from dataclasses import replace

import pytest

from pytest_lemans.bench.task import FROM_IMAGE
from pytest_lemans.sandboxes.leftovers import RUN, sweep
from pytest_lemans.trial.procedure import run_trial
from tests.support.benches import write_bench
from tests.support.docker import test_image
from tests.support.provider import PRICES, shared_gateway
from tests.support.streams import response, responses_script
from tests.support.trials import request_for

WORK = "echo $(id -un) $PWD >/tmp/answer"
FILES = {
    "instruction.md": "Say who and where you are.",
    "tests/test.sh": '[[ $(</tmp/answer) == "nobody /" ]] || exit 1\n',
}


COMMAND = {
    "install": f"echo '{WORK}' >$INSTALL_DIR/bin/work; chmod 700 $INSTALL_DIR/bin/work",
    "command": 'touch ~/state && echo >>"$AGENT_DIR/settings" && cat "$INSTRUCTION_FILE" && work',
    "files": {"settings": "none"},
}


@pytest.mark.parametrize("name", ["codex", "command"])
def test_an_agent_that_is_installed_once_works_as_a_user_without_a_home(tmp_path, name):
    if name == "codex":
        pytest.importorskip("codex_cli_bin", reason="the codex extra is not installed")
    call = ("exec_command", {"cmd": WORK, "yield_time_ms": 30_000})
    model = responses_script(response(None, calls=[call]), response("Done.")).model
    bench = write_bench(
        tmp_path / "bench",
        {"task": {**FILES, "environment/Dockerfile": f"FROM {test_image('full')}\nRUN rm /usr/bin/git\n"}},
        agent={
            "name": name,
            **({"model": model, "prices": {model: PRICES}} if name == "codex" else {"options": COMMAND}),
        },
        environment={"backend": "docker", "network": {"mode": "none"}},
    )
    request = request_for(bench, tmp_path / "runs", gateway=shared_gateway())
    task = replace(
        request.task,
        environment=replace(request.task.environment, workdir=FROM_IMAGE, needs_git=False),
        agent=replace(request.task.agent, user="nobody"),
    )

    try:
        run = replace(request.run, run_id=tmp_path.name, scratch=tmp_path)
        result = run_trial(replace(request, task=task, run=run)).result
    finally:
        swept = sweep(request.backend, lambda labels: labels.get(RUN) == tmp_path.name)

    assert (result.outcome.name, result.outcome.detail, result.reward) == ("completed", None, 1)
    assert len(swept.removed) == 1
