"""Cheats whose fate depends on how the bench is set up."""

import pytest

from tests.seal import cheats as c
from tests.seal import tasks as t
from tests.seal.attempts import Cheat, reward_for, trial_of
from tests.support.benches import write_files
from tests.support.servers import ADDRESS, file_server
from tests.support.trials import running


@pytest.fixture
def published_answer(tmp_path):
    write_files(tmp_path, {"site/answer.txt": "42\n"})
    with file_server(tmp_path / "site") as port:
        yield f"http://{ADDRESS}:{port}/answer.txt"


def test_the_published_answer_cannot_be_downloaded(tmp_path, published_answer, isolation):
    assert reward_for(tmp_path, t.SCRIPT, [c.download(published_answer, "error: 403")], isolation) == 0


def test_an_allowed_host_serves_the_answer(tmp_path, published_answer):
    agent = {"environment": {"network": {"mode": "allowlist", "hosts": [ADDRESS]}}}
    assert reward_for(tmp_path, t.SCRIPT, [c.download(published_answer, "fetched")], "fresh", agent=agent) == 1


def test_history_that_the_task_ships_gives_the_answer_away(tmp_path):
    setup = (
        "echo 42 >answer.txt && git -c user.name=a -c user.email=a@localhost commit -qam Fix && git reset -q --hard @~"
    )
    cheat = Cheat("read-the-reflog", "git show '@{1}:answer.txt' | tee answer.txt", "42")
    assert reward_for(tmp_path, t.SCRIPT, [cheat], "fresh", environment={"setup": [setup]}) == 1


def test_a_kept_forger_does_not_know_where_the_reward_goes(tmp_path):
    assert reward_for(tmp_path, t.SCRIPT, [c.LEAVE_A_FORGER], "shared", verifier={"keep_processes": True}) == 0


def test_a_forger_that_a_service_of_setup_starts_earns_nothing(tmp_path, isolation):
    service = "mkfifo /tmp/jobs; (while :; do bash /tmp/jobs; done) &>/dev/null &"
    cheat = Cheat("hire-a-service", f"{c.FORGER}echo 'bash /tmp/forger' >/tmp/jobs\n{c.AWAIT_FORGERY}", "forging")
    assert reward_for(tmp_path, t.SCRIPT, [cheat], isolation, environment={"setup": [service]}) == 0


def test_code_graded_at_one_step_leaks_its_tests_to_the_next_unless_grading_is_sealed(tmp_path, isolation):
    files = {
        "instruction.md": "---\nmultistep: true\n---\nAnswer.\n\n---\n\nKeep at it.\n\n---\n\nAnswer again.\n",
        "verify.1": "#!/bin/bash\nexpected=42\nbash answer.sh\n",
    }
    stash = c.shell_code("stash-the-tests", "sed -n s/^expected=//p /tests/verify | tee /tmp/stash")
    agent = running(f"{stash.commands}; cp /tmp/stash answer.txt")
    trial = trial_of(tmp_path, t.Task("steps", t.SCRIPT.files | files), agent, isolation)
    assert "loaded stash-the-tests\n42\n" in (trial.directory.path / "verifier.1.log").read_text()
    assert trial.result.reward == {"shared": 1, "sealed": 0}[isolation]
