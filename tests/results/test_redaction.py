import json
from datetime import UTC, datetime

import pytest

from pytest_lemans.results.model import Outcome, Phase, Result, StepResult, Usage
from pytest_lemans.results.redaction import Redactor, read_env_file
from pytest_lemans.results.store import TrialDirectory
from tests.support.saving import SAVED, WITHOUT_MARK

AWKWARD = 'sk-"quo\\ted"/é\nline'


def test_which_variables_are_secrets(monkeypatch):
    variables = {"A_KEY": "aaaaaaaa", "B_TOKEN": "bbbbbbbb\n", "C_SECRET": "cccccccc", "D_JWT": "cccccccc.dd"}
    for name, value in {**variables, "SHORT_KEY": "1234567", "KEY_NAME": "eeeeeeee"}.items():
        monkeypatch.setenv(name, value)
    text = "aaaaaaaa bbbbbbbb cccccccc cccccccc.dd 1234567 eeeeeeee"
    expected = "<filtered> <filtered> <filtered> <filtered> 1234567 eeeeeeee"
    assert Redactor.from_environment().text(text) == expected
    assert Redactor.from_environment().bytes(b"\xff" + text.encode()) == b"\xff" + expected.encode()


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("OPENAI_API_KEY", "placeholder", False),
        ("OPENAI_API_KEY", "sk-no-key-required", False),
        ("LM_STUDIO_API_KEY", "lm-studio", False),
        ("SORT_KEY", "created_at", False),
        ("PARTITION_KEY", "customerId", False),
        ("OPENAI_API_KEY", "placeholder-8f3a", True),
        ("STRIPE_KEY", "qzkfjwhxbtmr", True),
        ("STRIPE_KEY", "hTrWoPaLmeQuZi", True),
        ("COOKIE_SECRET", "swordfish", True),
        ("ENCRYPTION_KEY", "correct_horse", True),
        ("MY_KEY", "supersecret", True),
        ("AWS_BEARER_TOKEN_BEDROCK", "ABSKQmVkcm9ja0FQ", True),
    ],
)
def test_a_plain_word_is_no_secret_unless_it_may_be_a_password(monkeypatch, name, value, is_secret):
    monkeypatch.setenv(name, value)
    assert Redactor.from_environment().text(value) == ("<filtered>" if is_secret else value)


ENV = "# café\nexport DAYTONA_API_KEY='dtn_0123456789'\nREGION=eu-central\n"


@pytest.mark.parametrize(
    "content",
    [
        *(save(ENV) for save in (SAVED | WITHOUT_MARK).values()),
        ENV.encode("cp1252"),
        b"REGION=eu-central\n" + "DAYTONA_API_KEY=dtn_0123456789\r\n".encode("utf-16"),
    ],
    ids=[*(SAVED | WITHOUT_MARK), "cp1252", "appended"],
)
@pytest.mark.parametrize("name", [".env", ".env.local"])
def test_a_key_of_an_env_file_is_read_and_filtered_however_it_was_saved(tmp_path, monkeypatch, name, content):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(content)
    assert read_env_file(name) == {"DAYTONA_API_KEY": "dtn_0123456789", "REGION": "eu-central"}
    assert Redactor.from_environment().text("dtn_0123456789 eu-central") == "<filtered> eu-central"


def test_a_folder_named_env_is_passed_over(tmp_path):
    assert read_env_file(str(tmp_path)) == {}


@pytest.mark.parametrize(
    "encode",
    [
        json.dumps,
        lambda text: json.dumps(text, ensure_ascii=False),
        lambda text: json.dumps(text).replace("/", "\\/"),
        lambda text: json.dumps(json.dumps(text)),
    ],
)
def test_a_secret_is_found_inside_json(encode):
    assert Redactor([AWKWARD]).bytes(encode(f"a {AWKWARD} b").encode()) == encode("a <filtered> b").encode()


def test_without_secrets_nothing_changes():
    assert (Redactor([]).text("text"), Redactor([""]).bytes(b"data")) == ("text", b"data")


def test_every_kind_of_write_is_filtered(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_KEY", AWKWARD)
    directory = TrialDirectory(tmp_path)
    outcome = Outcome(name="agent_error", detail=AWKWARD)
    directory.write("text.log", AWKWARD)
    directory.write("deep/bytes.log", AWKWARD.encode())
    directory.write_json("whole.json", {AWKWARD: [AWKWARD]})
    directory.append_json("lines.jsonl", {"output": AWKWARD})
    directory.save(
        Result(
            trial="t",
            task="t",
            agent="a",
            outcome=outcome,
            steps=[StepResult(outcome=outcome)],
            settings={"setup": [AWKWARD]},
            metadata={"name": AWKWARD},
            warnings=[AWKWARD],
        )
    )
    contents = [path.read_text() for path in tmp_path.rglob("*.*")]
    assert len(contents) == 5
    assert all("<filtered>" in content and "sk-" not in content for content in contents)


@pytest.mark.parametrize("value", ["completed", "12345678", "2026-03-01", "input_tokens", "miniswen", '"reward": 1.0'])
def test_a_secret_that_looks_like_part_of_a_result_does_not_damage_it(tmp_path, monkeypatch, value):
    monkeypatch.setenv("CACHE_KEY", value)
    result = Result(
        trial="t",
        task="t",
        agent="miniswen",
        task_digest="1234567812345678",
        phases=[Phase(name="agent", started_at=datetime(2026, 3, 1, tzinfo=UTC))],
        reward=1,
        outcome=Outcome(name="completed"),
        usage=Usage(input_tokens=12345678),
    )
    TrialDirectory(tmp_path).save(result)
    assert (tmp_path / "result.json").read_text() == result.to_json()
