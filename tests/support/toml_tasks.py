"""Tasks in Harbor's format, one of each kind. The oracle solves each, and doing nothing solves none."""

from tests.support.benches import write_files


def grader(condition):
    return f"#!/bin/bash\nif {condition}; then echo 1; else echo 0; fi >/logs/verifier/reward.txt\n"


def script(commands):
    return f"#!/bin/bash\nset -e\n{commands}\n"


def write_tasks(folder, tasks):
    write_files(folder, {f"{name}/{path}": text for name, files in tasks.items() for path, text in files.items()})
    return folder


def simple(settings="", image="debian:12.5"):
    return {
        "task.toml": f'{settings}\n[environment]\ndocker_image = "{image}"\n',
        "instruction.md": "Create /tmp/done.\n",
        "solution/solve.sh": script("touch /tmp/done"),
        "tests/test.sh": grader("test -e /tmp/done"),
        "tests/test_outputs.py": "raise SystemExit('imported on the host')\n",
    }


def needing_a_gpu():
    task = simple()
    return task | {"task.toml": task["task.toml"] + "gpus = 1\n"}


def plain(image_without_git):
    return {
        "task.toml": 'version = "1.0"\n[agent]\ntimeout_sec = 600\n[environment]\nmemory = "1G"\n',
        "instruction.md": "<!-- harbor-canary GUID 0 -->\n\nWrite who and where you are to answer.txt.\n",
        "environment/Dockerfile": (
            f"FROM {image_without_git}\n"
            "RUN echo worker:x:1234:1234::/srv/desk:/bin/bash >>/etc/passwd && install -d -o 1234 /srv/desk\n"
            "USER worker\nWORKDIR /srv/desk\n"
        ),
        "solution/solve.sh": '#!/usr/bin/perl\nsystem(q(echo "$(id -un) $PWD" >answer.txt));\n',
        "tests/test.sh": grader('[[ $(id -un) == worker && $(cat answer.txt) == "worker /srv/desk" ]]'),
    }


def multistep(image):
    return {
        "task.toml": (
            f'[environment]\ndocker_image = "{image}"\nworkdir = "/srv/steps"\n'
            '[[steps]]\nname = "write"\nmin_reward = 1.0\n[[steps]]\nname = "copy"\n'
        ),
        "steps/write/instruction.md": "Write one to first.txt.\n",
        "steps/write/solution/solve.sh": script("echo one >first.txt"),
        "steps/write/tests/test.sh": grader("grep -qx one first.txt"),
        "steps/copy/instruction.md": "Join first.txt and given.txt in second.txt.\n",
        "steps/copy/workdir/setup.sh": "echo two >given.txt\n",
        "steps/copy/solution/solve.sh": script("cat first.txt given.txt >second.txt"),
        "steps/copy/tests/test.sh": script(
            "[[ $(xargs <second.txt) == 'one two' ]] && right=1\n"
            'echo "{\\"reward\\": ${right:-0}, \\"lines\\": 0.5}" >/logs/verifier/reward.json'
        ),
    }


def separate(image):
    return {
        "task.toml": 'artifacts = ["/app/report.txt"]\n[verifier]\nenvironment_mode = "separate"\n',
        "instruction.md": "Write 42 to /app/report.txt.\n",
        "environment/Dockerfile": f"FROM {image}\nWORKDIR /app\n",
        "solution/solve.sh": script("test ! -e /tests/test.sh\necho 42 >report.txt\ntouch undeclared.txt"),
        "tests/Dockerfile": f"FROM {image}\nCOPY test.sh /tests/test.sh\nRUN echo 42 >/expected.txt\n",
        "tests/test.sh": grader("cmp /app/report.txt /expected.txt && test ! -e /app/undeclared.txt"),
    }


def server(image_with_python):
    serve = "python3 -m http.server --bind 127.0.0.1"
    fetch = "curl -fsS --noproxy '*' http://127.0.0.1"
    return {
        "task.toml": f'[environment.healthcheck]\ncommand = "{fetch}:8001/word"\ninterval_sec = 0.2\nretries = 500\n',
        "instruction.md": "Serve on port 8002 the word that port 8001 serves.\n",
        "environment/Dockerfile": (
            f'FROM {image_with_python}\nCOPY start.sh /start.sh\nWORKDIR /app\nENTRYPOINT ["bash", "/start.sh"]\n'
        ),
        "environment/start.sh": f'mkdir /given\necho mulsanne >/given/word\n{serve} -d /given 8001 &\nexec "$@"\n',
        "solution/solve.sh": script(
            f"{fetch}:8001/word >word\nnohup {serve} 8002 >/dev/null 2>&1 &\n"
            f"until {fetch}:8002/word; do sleep 0.1; done"
        ),
        "tests/test.sh": grader(f"[[ $({fetch}:8002/word) == mulsanne && $({fetch}:8001/word) == mulsanne ]]"),
    }


def reading(variable, length, image):
    """It prints the variable wherever it can. The image has no WORKDIR."""
    settings = f'[solution.env]\nKEY = "${{{variable}}}"\nOTHER = "${{HOME:-withheld}}"\n'
    settings += f'[verifier.env]\nKEY = "${{{variable}}}"\n'
    return simple(settings, image) | {
        "solution/solve.sh": script('echo "$KEY" | tee /logs/artifacts/key\necho "${#KEY} $OTHER $PWD" >/tmp/done'),
        "tests/test.sh": grader(f'echo "$KEY" >&2; [[ $(cat /tmp/done) == "{length} withheld /" && -n $KEY ]]'),
    }
