import pytest

from pytest_lemans.graders.downloads import Downloads

UV = "apt-get install -y curl\ncurl -LsSf https://example.org/uv/install.sh | sh\nuvx \\\n --with pandas pytest /tests"
PIP = "pip3 install pytest PyYAML 2>/dev/null || true\npython3 -m pytest /tests"
NO_HOST = "curl: (6) Could not resolve host: example.org\n"
STARTED = "===== test session starts =====\n"
FAILED = f"{STARTED}===== 2 failed, 1 passed in 0.1s =====\n"


@pytest.mark.parametrize(
    ("script", "log", "cause"),
    [
        (UV, f"{NO_HOST}/tests/test.sh: line 3: uvx: command not found", "curl: (6)"),
        (UV, "/tests/test.sh: line 3: uvx: command not found", "uvx: command"),
        (UV, "\x1b[31merror\x1b[0m: Failed to fetch: `https://example.org/simple/pytest/`", "Failed to fetch"),
        (UV, "  ╰─▶ Because pandas was not found in the package registry and you require pandas", "Because pandas"),
        (PIP, "/usr/bin/python3: No module named pytest", "No module"),
        (PIP, f"ERROR: No matching distribution found for pyyaml\n{FAILED}No module named 'yaml'", "No matching"),
        ("apt-get install -y jq; jq . out", "E: Unable to locate package jq\nsh: 1: jq: not found", "Unable to"),
        ("npm ci && npm test", "npm error code EAI_AGAIN", "EAI_AGAIN"),
        ("cargo test", "error: failed to get `serde` as a dependency of package `a`", "serde"),
        ("bundle install", "Could not fetch specs from https://example.org/", "specs"),
    ],
)
def test_a_failed_download_is_named(script, log, cause):
    assert cause in Downloads.of([script]).failure_in(log)


@pytest.mark.parametrize(
    ("script", "log"),
    [
        (UV, NO_HOST + FAILED),
        (UV, f"{NO_HOST}{STARTED}No module named 'solution'\n===== 1 error in 0.1s ====="),
        (UV, f"{FAILED}stderr of report.py: No module named 'pandas'"),
        (UV, "/tests/test.sh: line 9: wordcount: command not found"),
        ("pip install -r requirements.txt", "ERROR: No matching distribution found for reqests"),
        (f"{PIP}\ncurl -f http://localhost:80/a | python3 -m json.tool", "curl: (7) Failed to connect to localhost"),
        ("# pip install pytest\npytest", "pytest: command not found"),
    ],
)
def test_what_the_image_had_anyway_or_the_work_lacks_is_no_failed_download(script, log):
    assert Downloads.of([script]).failure_in(log) is None
