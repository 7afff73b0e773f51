"""What must hold after the soak. Each check reads the files itself, and returns what it finds wrong."""

import csv
import io
import json
import math
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any


def stored_results(runs: Path) -> list[dict[str, Any]]:
    """One that does not parse is left to `damaged_files`."""
    results = []
    for path in sorted(runs.glob("*/*/result.json")):
        with suppress(ValueError):
            results.append(json.loads(path.read_bytes()))
    return results


def scored(runs: Path) -> list[dict[str, Any]]:
    return [result for result in stored_results(runs) if result["outcome"].get("scored")]


def miscounted_cells(runs: Path, tasks: Collection[str], models: Collection[str], attempts: int) -> list[str]:
    found = Counter((result["task"], result["model"], result["index"]) for result in scored(runs))
    wanted = Counter((task, model, index) for task in tasks for model in models for index in range(1, attempts + 1))
    return [f"{cell} is scored {found[cell]} times" for cell in sorted(found | wanted) if found[cell] != wanted[cell]]


def wrong_grades(runs: Path, rewards: Mapping[str, float]) -> list[str]:
    return [
        f"{result['trial']} of {result['model']} scored {result['reward']}: {result.get('grade_detail')}"
        for result in scored(runs)
        if result["reward"] != rewards[result["model"]]
    ]


def damaged_files(runs: Path) -> list[str]:
    files = sorted(path for path in runs.rglob("*") if path.is_file())
    return [f"{path.relative_to(runs)}: {damage}" for path in files if (damage := _damage(path))]


def _damage(path: Path) -> str | None:
    if path.suffix == ".tmp":
        return "a temporary file"
    if path.suffix not in (".json", ".jsonl", ".csv"):
        return None
    try:
        text = path.read_text()
        if path.suffix == ".json":
            json.loads(text)
        elif text and not text.endswith("\n"):
            return "its last line is cut off"
        elif path.suffix == ".jsonl":
            for line in text.split("\n")[:-1]:
                json.loads(line)
        elif len({len(row) for row in csv.reader(io.StringIO(text), strict=True)}) != 1:
            return "its rows differ in length"
    except (ValueError, csv.Error) as error:
        return str(error)
    return None


def voided_by_the_model(runs: Path, words: str) -> list[str]:
    """`words` are in every error that is the model's own."""
    outcomes = ((result["trial"], result["outcome"]) for result in stored_results(runs))
    return [f"{trial}: {each}" for trial, each in outcomes if not each.get("scored") and words in str(each)]


def ledger_lines(runs: Path) -> list[dict[str, Any]]:
    lines = []
    for ledger in runs.glob("*/*/spend.jsonl"):
        for line in ledger.read_bytes().splitlines():
            with suppress(ValueError):
                lines.append(json.loads(line))
    return lines


def ledger_dollars(runs: Path) -> float:
    return math.fsum(line["cost_usd"] or 0 for line in ledger_lines(runs))


def hidden_calls(shown: int, served: int, lines: Collection[Mapping[str, Any]]) -> list[str]:
    """`served` counts the calls that the provider billed, or may have. Each needs a price or a mention."""
    priced = sum(line["cost_usd"] is not None for line in lines)
    unknown = max(served, len(lines)) - priced
    return [] if shown >= unknown else [f"{unknown} calls have no stored price, and only {shown} are shown as unknown"]


def miscounted_spend(stored: float, billed: int, price: float, may_be_lost: int) -> list[str]:
    """`stored` is in dollars; `billed` and `may_be_lost` count replies."""
    if 0 <= billed - round(stored / price) <= may_be_lost:
        return []
    return [f"${stored:.3f} is stored of ${billed * price:.3f} billed, and at most {may_be_lost} replies may be lost"]


def leftovers(scratch: Path) -> list[str]:
    return sorted(path.name for path in scratch.iterdir())
