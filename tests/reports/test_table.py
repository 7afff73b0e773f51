import csv
import io

from pytest_lemans.reports.tables import trial_csv, trial_markdown, trial_table
from tests.support.rows import row

USAGE = {"input_tokens": 1200, "output_tokens": 50, "steps": 4, "cost_usd": 0.12345}
PHASES = [{"name": "agent", "started_at": "2026-03-01T12:00:00.5Z", "finished_at": "2026-03-01T12:03:07.5Z"}]


def column(rows, name):
    header, *lines = (line.split() for line in trial_table(rows).splitlines())
    return [line[header.index(name)] for line in lines]


def test_the_table():
    rows = [row("b", None, usage=None, model=None), row("a", usage=USAGE, phases=PHASES, model="x/y#max")]
    assert trial_table(rows).splitlines() == [
        "task  agent     model      reward  outcome      cost_usd  steps  tokens  duration  trial",
        "a     miniswen  y#max      1       completed    $0.1235   4      1.3K    3m 7s     a__abcdefg",
        "b     miniswen  (default)  -       agent_error  -         -      -       -         b__abcdefg",
    ]


def test_the_csv_holds_raw_values():
    solved = row("a", usage=USAGE, phases=PHASES, credit=0.8, tags=["x", "y"], features={"f": True, "g": False})
    assert trial_csv([solved, row("b", None, usage=None, detail='one, "two"')]).splitlines() == [
        "task,agent,model,reward,credit,completed_steps,total_steps,features_passed,features_total,outcome,scored,"
        "cost_usd,steps,tokens,duration,started_at,trial,tags,detail",
        "a,miniswen,host/m,1.0,0.8,,,1,2,completed,true,0.12345,4,1250,187.0,2026-03-01T12:00:00Z,a__abcdefg,x y,",
        'b,miniswen,host/m,,,,,,,agent_error,false,,,,,,b__abcdefg,,"one, ""two"""',
    ]


def test_trials_of_a_task_are_in_the_order_they_started():
    starts = {"a": None, "b": "2026-03-01T12:00:00", "c": "2026-03-01T13:00:00+02:00", "d": None}
    rows = [row(trial=trial, phases=[{"name": "agent", "started_at": start}]) for trial, start in starts.items()]
    assert column(rows, "trial") == ["c", "b", "a", "d"]


def test_optional_columns_appear_when_a_row_needs_them():
    rows = [row("a", credit=0.25, features={"f": True, "g": False}), row("b", 0)]
    assert (column(rows, "credit"), column(rows, "features")) == (["0.25", "0"], ["1/2", "-"])


def test_a_missing_total_is_borrowed_from_the_same_task():
    rows = [
        row("a", 0, steps=[{}]),
        row("a", 0, steps=[{}, {}], total_steps=5),
        row("b", 0, steps=[{}]),
        row("b", 1, steps=[{}, {}, {}]),
        row("c", 0, steps=[{}]),
        row("d"),
    ]
    assert column(rows, "progress") == ["1/5", "2/5", "1/3", "3/3", "1/?", "-"]


def test_unknown_spend_differs_from_none_and_from_zero():
    in_agent_phase = {"usage": None, "phases": [{"name": "agent"}]}
    rows = [
        row("a", cost=0),
        row("b", cost=None),
        row("c", None, usage=None),
        row("d", None, format=None, **in_agent_phase),
        row("e", None, format=None, agent="oracle", **in_agent_phase),
    ]
    assert column(rows, "cost_usd") == ["$0", "?", "-", "?", "-"]


def test_hostile_text_stays_text_in_a_terminal():
    table = trial_table([row("\x1b[2Jred\u202e\nsecond line", trial="x")])
    assert table.splitlines()[1].startswith("\\x1b[2Jred\\u202e  miniswen")
    assert len(table.splitlines()) == 2


def test_wide_characters_keep_the_columns_straight():
    lines = trial_table([row("課題課"), row("abc")]).splitlines()
    assert [line.partition("miniswen")[0] for line in lines[1:]] == ["abc     ", "課題課  "]


def test_hostile_text_stays_text_in_a_spreadsheet():
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t1", "\n=1"]
    rows = [row(str(index), detail=detail) for index, detail in enumerate([*formulas, "a\r=1\0", "a=1"])]
    details = [line["detail"] for line in csv.DictReader(io.StringIO(trial_csv(rows)))]
    assert details == [*("'" + formula for formula in formulas), "a\\r=1\\x00", "a=1"]


def test_hostile_text_stays_text_in_markdown():
    cells = {
        "plain name-1.2": "plain name-1.2",
        "<img src=x>": "`<img src=x>`",
        "[a](b)": "`[a](b)`",
        "www.example.com": "`www.example.com`",
        "a|b": "`a\\|b`",
        "a\\|b": "`a\\\\\\|b`",
        "`<b>``": "``` `<b>`` ```",
    }
    for task, cell in cells.items():
        assert trial_markdown([row(task)]).splitlines()[2].startswith(f"| {cell} | miniswen |")
