import json
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from pytest_lemans.bench.config import validate
from pytest_lemans.bench.documents import Document
from pytest_lemans.bench.json_schema import SCHEMA_FILE, schema_text
from pytest_lemans.bench.problems import Problems
from pytest_lemans.bench.schema import BenchFile, Section
from pytest_lemans.errors import ConfigError

VALUES = yaml.safe_load("""
[~, true, 0, 3, 2.5, -1, '', ' ', a, 'a b', "a\\nb", '7', '-7', '2.5', '1e-3', $5, 45 s, 1h30m, 30M, 1h30, 2gb, 2GiB,
 64KB, 2B, /, /srv/app, ., ./, ./a, .git, ../a, a/../b, a..b, none, allowlist, fresh, linux/arm64, 'https://a.test',
 [], [a], [a, b], [~], [/a], [[a, b]], [[a, b, c]], [{a: b}], {}, {a: ~}, {a: b}, {a: {}}, {a: {image: x}},
 {a: {input: 1}}, {a: {input: -1}}, {commands: a}, {files: [a]}]
""")
# Only the loader parses hosts in full and knows the words that spell a switch, so these get clear cases.
OWN_VALUES = {
    "hosts": [None, "a.test", ["*.a.test", "10.0.0.0/8", "::1"], "https://a.test", "a, b", [3], {}],
    "keep_processes": [None, True, False, "maybe", []],
    "expose_credentials": [None, True, False, "maybe", []],
}


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(SCHEMA_FILE.read_text())
    Draft7Validator.check_schema(schema)
    return Draft7Validator(schema)


def one_key_documents(model):
    for key, field in model.model_fields.items():
        yield from ({key: value} for value in OWN_VALUES.get(key, VALUES))
        if isinstance(field.default, Section):
            yield from ({key: inner} for inner in one_key_documents(type(field.default)))


def loader_accepts(document):
    problems = Problems()
    validate(BenchFile, Document(document), Path("/bench/bench.yml"), problems)
    try:
        problems.raise_errors()
    except ConfigError:
        return False
    return not problems.warnings()


def test_the_shipped_schema_is_current():
    assert SCHEMA_FILE.read_text() == schema_text(), "run: python -m pytest_lemans.bench.json_schema"


def test_it_agrees_with_the_loader_on_every_key(validator):
    verdicts = [(document, loader_accepts(document)) for document in one_key_documents(BenchFile)]
    assert {accepted for _, accepted in verdicts} == {True, False}
    assert [(document, accepted) for document, accepted in verdicts if validator.is_valid(document) != accepted] == []


def test_it_accepts_the_example_bench_and_marks_a_slip_in_it(validator):
    text = (Path(__file__).parents[2] / "example_bench/bench.yml").read_text()
    validator.validate(yaml.safe_load(text))
    (error,) = validator.iter_errors(yaml.safe_load(text.replace("\nagent:", "\nagnet:")))
    assert "agnet" in error.message
