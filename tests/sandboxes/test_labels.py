import json
import subprocess
import sys

import pytest

from pytest_lemans.sandboxes.leftovers import OWNER, is_abandoned, sandbox_labels

PRINT_LABELS = "import json, pytest_lemans.sandboxes.leftovers as l\n"
PRINT_LABELS += "print(json.dumps(l.sandbox_labels(task='', trial='', run='')))"


@pytest.fixture(scope="module")
def of_an_ended_process():
    return json.loads(subprocess.check_output([sys.executable, "-c", PRINT_LABELS]))


def changed(labels, field, value):
    fields = labels[OWNER].split("-")
    fields[["account", "boot", "namespace", "pid", "start"].index(field)] = value
    return {OWNER: "-".join(fields)}


def test_a_sandbox_is_abandoned_once_its_process_is_gone(of_an_ended_process):
    mine = sandbox_labels(task="t", trial="t__1", run="r")
    assert not is_abandoned(mine)
    assert is_abandoned(of_an_ended_process)
    assert is_abandoned(changed(mine, "start", "1")), "its pid has gone to another process"
    assert is_abandoned(changed(mine, "boot", "earlier"))


def test_what_cannot_be_known_to_be_ours_and_dead_is_left_alone(of_an_ended_process):
    assert not is_abandoned(changed(of_an_ended_process, "account", "another"))
    assert not is_abandoned(changed(of_an_ended_process, "namespace", "container"))
    assert not is_abandoned(changed(of_an_ended_process, "pid", "self"))
    assert not is_abandoned({"lemans.task": "a container of the Ruby gem"})
    assert not is_abandoned({OWNER: "nonsense"})
