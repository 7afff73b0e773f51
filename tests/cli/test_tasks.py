from pytest_lemans.cli.main import main
from tests.support.benches import GREETING, write_bench

LABELLED = "---\ndifficulty: hard\ntags: [ruby, bugfix]\ndescription: |\n  Fix the\n  cart\n---\nFix it.\n"


def test_tasks_are_listed_with_the_gems_columns(tmp_path, monkeypatch, capsys):
    tasks = {"cart": {**GREETING, "instruction.md": LABELLED}, "greeting": GREETING}
    monkeypatch.chdir(write_bench(tmp_path, tasks, remarks={}))
    assert main(["tasks"]) == 0
    output = capsys.readouterr()
    assert output.out.splitlines() == [
        "task      difficulty  tags         description",
        "cart      hard        ruby,bugfix  Fix the cart",
        "greeting  easy",
    ]
    assert "remarks" in output.err

    assert main(["tasks", "--tag", "ruby", "--tag", "go"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["task", "cart"]

    assert main(["tasks", "--tag", "rubby"]) == 1
    assert "Did you mean 'ruby'?" in capsys.readouterr().err


def test_a_bench_without_tasks_is_an_error(tmp_path, capsys):
    assert main(["tasks", "--bench", str(write_bench(tmp_path, {}))]) == 1
    assert "has no tasks" in capsys.readouterr().err
