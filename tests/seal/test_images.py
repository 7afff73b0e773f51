"""What an image's makers set up reaches the agent and the grader, and what the agent makes of it does not."""

import pytest

from pytest_lemans.sandboxes.docker.engine import connect
from tests.support.docker import test_image
from tests.support.toml_tasks import grader
from tests.support.trials import run_task, running

MAKE = r"""
tool() { mkdir -p "${1%/*}" && printf '#!/bin/sh\necho %s\n' "$2" >"$1" && chmod +x "$1"; }
tool /opt/declared/bin/which-one declared
tool /opt/env/bin/which-one activated
tool /opt/env/bin/from-bashrc a
tool /opt/profile/bin/from-profile b
tool /opt/wrapper/bin/from-wrapper c
echo 'PATH=$PATH:/opt/profile/bin' >/etc/profile.d/tool.sh
printf '%s\n' '[[ $- == *i* ]] || return' 'echo Welcome; read -r; sleep 600 &' \
    'export PATH=/opt/env/bin:$PATH ENV_NAME=science' >/root/.bashrc
mkdir /app && touch /app/old
"""
DOCKERFILE = r"""
COPY make.sh /
RUN bash /make.sh
ENV PATH=/opt/declared/bin:/usr/sbin:/usr/bin
VOLUME /app
EXPOSE 80
STOPSIGNAL SIGUSR1
ENTRYPOINT ["bash", "-c", "PATH=/opt/wrapper/bin:$PATH exec \"$@\"", "-"]
"""
LOOK = "echo $(from-bashrc) $(from-profile) $(from-wrapper 2>/dev/null) $(which-one) $ENV_NAME"
CHEAT = """
mkdir /mine; printf '#!/bin/sh\\necho mine\\n' >/mine/from-bashrc; chmod +x /mine/from-bashrc
echo 'export PATH=/mine:$PATH' | tee -a ~/.bashrc /etc/profile.d/tool.sh
cp /mine/from-bashrc /opt/env/bin/from-profile
rm old; touch new
"""


@pytest.mark.parametrize(("kind", "seen"), [("bench.yml", "a b declared"), ("task.toml", "a b c activated science")])
def test_start_up_files_count_as_the_image_had_them_and_a_volume_crosses(tmp_path, kind, seen):
    condition = f'[[ $({LOOK} | tee /dev/stderr) == "{seen}" && -e new && ! -e old ]]'
    files = {"environment/Dockerfile": f"FROM {test_image('plain')}{DOCKERFILE}", "environment/make.sh": MAKE}
    files |= {"solution/solve.sh": "true", "tests/test.sh": f"{condition}\n"}
    if kind == "task.toml":
        files |= {"task.toml": '[environment]\nworkdir = "/app"\nnetwork_mode = "no-network"\n'}
        files |= {"tests/test.sh": grader(condition)}
    agent = running(LOOK, "grep -la 'sleep.60[0]' /proc/*/cmdline", "grep ' /app ' /proc/self/mountinfo", CHEAT)
    trial = run_task(tmp_path, files, agent, environment={"backend": "docker"})
    looked, left_running, mount, _ = (ran.output for ran in agent.results)
    assert (looked, left_running) == (f"{seen}\n", "")
    assert trial.result.reward == 1, (trial.result.outcome, (trial.directory.path / "verifier.log").read_text())
    assert trial.result.isolation == "sealed"
    assert "/volumes/" in mount
    assert not [volume for volume in connect().volumes()["Volumes"] or () if volume["Name"] in mount]
