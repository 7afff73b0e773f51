import tempfile
from fractions import Fraction
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_lemans.bench.config import merge
from pytest_lemans.bench.digests import Hasher
from pytest_lemans.bench.problems import Problems
from pytest_lemans.bench.schema import BenchFile
from pytest_lemans.bench.values import parse_duration, parse_size
from tests.support.benches import write_files

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)

MILLISECONDS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
GAPS = st.sampled_from(["", " "])


@seeded
@given(st.integers(1, 10**10), GAPS)
def test_a_duration_is_the_same_in_one_unit_or_many(milliseconds, gap):
    parts, left = [], milliseconds
    for unit, length in MILLISECONDS.items():
        amount, left = divmod(left, length)
        parts += [f"{amount}{gap}{unit}"] if amount else []
    assert parse_duration(gap.join(parts)) == parse_duration(f"{milliseconds}ms") == milliseconds / 1000


@seeded
@given(st.integers(0, 10**7), st.integers(0, 2), st.sampled_from(["", "B", "iB", "b"]), st.booleans(), GAPS)
def test_a_size_is_the_nearest_megabyte_with_halves_up(tenths, power, ending, upper, gap):
    unit = ("MGT" if upper else "mgt")[power] + ending
    excess = parse_size(f"{tenths // 10}.{tenths % 10}{gap}{unit}") - Fraction(tenths, 10) * 1024**power
    assert Fraction(-1, 2) < excess <= Fraction(1, 2)


def section(**keys):
    return st.fixed_dictionaries({}, optional={key: st.none() | values for key, values in keys.items()})


NUMBERS = st.integers(1, 9)
WORDS = st.lists(st.sampled_from("abc"), max_size=2)
PROFILE = section(image=st.sampled_from("xy"), dockerfile=st.just("d/Dockerfile"))
DOCUMENTS = section(
    setup=section(commands=WORDS, files=WORDS),
    environment=section(
        resources=section(cpus=NUMBERS, memory=NUMBERS),
        profiles=section(a=PROFILE, b=PROFILE),
        network=section(mode=st.sampled_from(["none", "allowlist"]), hosts=WORDS),
    ),
    verifier=section(timeout=NUMBERS, restore=WORDS),
)


def read(document):
    return BenchFile.model_validate(document, context=Path("/bench"))


def laid_over(parent, child):
    if not (isinstance(parent, dict) and isinstance(child, dict)):
        return child
    return parent | {key: laid_over(parent.get(key), value) for key, value in child.items()}


@seeded
@given(st.lists(DOCUMENTS, min_size=2, max_size=4))
def test_a_chain_of_files_means_what_one_merged_file_would(chain):
    merged, flat = read(chain[0]), chain[0]
    for child in chain[1:]:
        merged, flat = merge(merged, read(child), child), laid_over(flat, child)
        assert merged.model_dump() == read(flat).model_dump()


TREES = st.dictionaries(
    st.sampled_from(["a", "ab", "b", "d/a", "d/b", "d.a", "d/e/a", ".a", "é a"]), st.sampled_from(["", "a", "b", "ab"])
)


def digest(files):
    with tempfile.TemporaryDirectory() as folder:
        write_files(folder, files)
        return Hasher(Problems()).tree(Path(folder)).digest


@seeded
@given(TREES)
def test_a_digest_ignores_place_order_and_litter(files):
    assert digest(files) == digest({"d/.DS_Store": "x", "__pycache__/a.pyc": "x"} | dict(reversed(files.items())))


@seeded
@given(TREES.filter(bool), st.data())
def test_any_change_to_a_file_changes_the_digest(files, data):
    name = data.draw(st.sampled_from(sorted(files)))
    rest = {other: text for other, text in files.items() if other != name}
    edited, renamed = rest | {name: files[name] + "z"}, rest | {name + "z": files[name]}
    split = rest | {name: "", name + "z": files[name]}
    assert len({digest(tree) for tree in (files, rest, edited, renamed, split)}) == 5
