import json
import re
import shutil
from urllib.parse import unquote

import pytest

from pytest_lemans.viewer.main import main
from tests.support.benches import write_files
from tests.support.stored import store

TRIAL = "sum__Abc1234"


def export(runs, site, *flags):
    return main(["--runs-dir", str(runs), "--export", str(site), *flags])


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_export_works_from_the_file_system(made_runs, tmp_path, browser_page):
    runs, site = shutil.copytree(made_runs, tmp_path / "runs"), tmp_path / "site"
    [trial] = runs.glob("*/solved__*")
    write_files(trial, {"logs/false.png": "<html>"})

    assert export(runs, site) == 0

    for page in site.rglob("*.html"):
        for link in re.findall(r'(?:href|src)="([^"#?]+)', page.read_text()):
            assert link.startswith("data:") or (page.parent / unquote(link)).is_file(), (page, link)
    browser_page.goto((site / "trials.html").as_uri())
    browser_page.locator(f'a[href*="/{trial.name}"]').first.click()
    browser_page.wait_for_url(f"**/{trial.name}.html*")
    assert "echo hello" in browser_page.text_content("main")


def test_no_exported_artifact_opens_as_a_document(tmp_path):
    trial = store(tmp_path / "runs", TRIAL)
    write_files(trial, dict.fromkeys(("a.html", "a.svg", "a.png", "b", "b.txt", "n" * 255), "<svg/>"))
    write_files(trial, {"real.gif": b"GIF89a", "both.html": b"GIF89a<html>"})
    write_files(tmp_path, {"outside": "private"})
    (trial / "link").symlink_to(tmp_path / "outside")

    assert export(tmp_path / "runs", tmp_path / "site") == 0

    texts = ("a.html", "a.svg", "a.png", "b", "b.txt", "both.html", "result.json")
    assert set(contents(tmp_path / f"site/api/runs/{TRIAL}/artifacts")) == {"real.gif", *(f"{n}.txt" for n in texts)}


def test_scores_only_gives_nothing_away_even_over_a_full_export(made_runs, tmp_path):
    runs, site = shutil.copytree(made_runs, tmp_path / "runs"), tmp_path / "site"
    for file in runs.glob("*/*/result.json"):
        result = json.loads(file.read_text())
        result |= {"tags": ["planted-tag"], "metadata": {"planted-key": "planted"}, "warnings": ["planted-warning"]}
        result["outcome"]["detail"] = "planted-detail"
        result["settings"]["verifier"]["command"] = f"planted-{result['task']}"
        file.write_text(json.dumps(result))
        write_files(file.parent, {"logs/planted-name.log": "planted-log"})
        rival = result | {"trial": result["trial"][:-7] + "Rival00", "model": "host/rival"}
        rival["settings"]["verifier"]["command"] = "planted-difference"
        write_files(runs, {f"rival/{rival['trial']}/result.json": json.dumps(rival)})
    write_files(runs, {"m/planted__Abc1234/result.json": "{"})
    words = {"planted", "greeting", "polite", "test_greets", "goodbye", "grader broke", "One file will do", str(runs)}

    def found():
        everything = b"".join(name.encode() + content for name, content in contents(site).items())
        return {word for word in words if word.encode() in everything}

    assert export(runs, site) == 0
    assert found() >= words - {str(runs)}
    assert export(runs, site, "--scores-only") == 0
    assert found() == set()
    assert not (site / "api").exists()
    assert len(list(site.glob("trials/*.html"))) == 8


@pytest.mark.parametrize(("exported", "foreign"), [(False, "index.html"), (True, "trials/notes.html")])
def test_a_folder_with_other_content_is_left_alone(tmp_path, capsys, exported, foreign):
    runs, site = tmp_path / "runs", tmp_path / "site"
    store(runs, TRIAL)
    if exported:
        assert export(runs, site) == 0
    write_files(site, {foreign: "mine"})
    before = contents(site)

    assert export(runs, site) == 1

    assert f"it holds {foreign}" in capsys.readouterr().err
    assert contents(site) == before


def test_it_does_not_export_into_the_runs(tmp_path, capsys):
    assert export(tmp_path, tmp_path / "site") == 1
    assert "inside the runs directory" in capsys.readouterr().err
