"""The GitHub Actions workflow that judges a pull request with `lemans ab`."""

import json
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from string import Template

from pytest_lemans.bench.git import run_git
from pytest_lemans.bench.problems import shown
from pytest_lemans.errors import ConfigError
from pytest_lemans.gateway.client import provider_of

_FILE = ".github/workflows/lemans.yml"
# Any other provider reads one key that is named after it.
_SECRETS = {
    "azure": ("AZURE_API_KEY", "AZURE_API_BASE", "AZURE_API_VERSION"),
    "azure_ai": ("AZURE_AI_API_KEY", "AZURE_AI_API_BASE"),
    "bedrock": ("AWS_BEARER_TOKEN_BEDROCK", "AWS_REGION_NAME"),
    "vertex_ai": ("VERTEXAI_CREDENTIALS", "VERTEXAI_PROJECT", "VERTEXAI_LOCATION"),
}
# The runner has Docker already.
_BUBBLEWRAP = """\
      - name: Set up bubblewrap
        run: |
          sudo apt-get update && sudo apt-get install -y bubblewrap
          sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
"""
_WORKFLOW = """\
# Did this pull request make the agent better? Written by `lemans init --ci github`, and yours to edit.
name: lemans

on:
  pull_request:
  push:
    branches: %branches

permissions: {}

# A run is never cancelled for a newer one, which reuses its trials.
concurrency: lemans-${{ github.ref }}

env:
  BENCH: %bench
  MAX_COST: "20" # US dollars a run
  ATTEMPTS: "3" # of each task, stored for the default branch

jobs:
  # Never skip this job: GitHub counts that as passed. Forks and Dependabot get no secrets, so for them it fails if the
  # agent has changed, and passes if not.
  ab:
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      pull-requests: write
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install lemans
        run: pip install -r requirements.txt # it names pytest-lemans
%{sandbox}
      # A pull request finds its own latest cache, or else the default branch's.
      - uses: actions/cache/restore@v4
        with:
          path: runs
          key: lemans-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: lemans-
      - name: Forget the last verdict
        run: rm -f runs/summary.md runs/summary.json

      # The checkout is the merge of the pull request, so its first parent differs by that alone.
      - name: Compare with the base
        id: ab
        if: github.event_name == 'pull_request'
        timeout-minutes: 330 # leaves time to save the trials
        run: lemans ab --base "$(git rev-parse HEAD^1)" --bench "$BENCH" --max-cost "$MAX_COST"
%{secrets}
      - name: Store the default branch's trials
        id: store
        if: github.event_name == 'push'
        timeout-minutes: 330
        run: lemans run --bench "$BENCH" --resume -k "$ATTEMPTS" --max-cost "$MAX_COST"
%{secrets}
      - uses: actions/cache/save@v4
        if: always() && (steps.ab.outcome != 'skipped' || steps.store.outcome != 'skipped')
        with:
          path: runs
          key: lemans-${{ github.run_id }}-${{ github.run_attempt }}

      # Without a verdict too, or the comment on an earlier commit would pass for this one's.
      - name: Post the verdict
        if: always() && github.event_name == 'pull_request'
        run: |
          page=runs/summary.md
          if [[ $OUTCOME == skipped || ! -s $page ]]; then
            page=$RUNNER_TEMP/no-verdict.md
            echo "lemans reached no verdict on the latest commit. The job's log says why." > "$page"
          fi
          cat "$page" >> "$GITHUB_STEP_SUMMARY"
          [[ $READ_ONLY == true ]] || gh pr comment "$NUMBER" --body-file "$page" --edit-last --create-if-none
        env:
          OUTCOME: ${{ steps.ab.outcome }}
          READ_ONLY: ${{ github.event.pull_request.head.repo.full_name != github.repository }}
          NUMBER: ${{ github.event.pull_request.number }}
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
"""


class _Template(Template):
    delimiter = "%"


@dataclass(frozen=True)
class Workflow:
    path: Path
    text: str
    secrets: tuple[str, ...]

    @property
    def report(self) -> str:
        """What was written, and what it still needs."""
        needs = [f"the repository's secret: gh secret set {name}" for name in self.secrets]
        needs.append("a line that installs pytest-lemans, in requirements.txt at the top of the repository")
        return "\n  ".join([f"created {shown(self.path)}\nIt needs:", *needs])


def github_workflow(bench: Path, models: Iterable[str], backends: Collection[str]) -> Workflow:
    """For the repository around `bench`, a folder that need not exist yet. It writes nothing."""
    bench = Path(os.path.realpath(bench))
    found = _git(next(filter(os.path.isdir, (bench, *bench.parents))), "rev-parse", "--show-toplevel")
    if not found:
        raise ConfigError(f"nothing was written, because {shown(bench)} is in no git repository; run `git init` first")
    top = Path(found)
    for taken in (top / _FILE, (top / _FILE).with_suffix(".yaml")):
        if os.path.lexists(taken):
            raise ConfigError(f"nothing was written, because {shown(taken)} exists; move it to get a new one")
    default = _git(top, "symbolic-ref", "refs/remotes/origin/HEAD").removeprefix("refs/remotes/origin/")
    names = [name for model in models for name in _secrets_of(model)]
    secrets = tuple(dict.fromkeys([*names, *(["DAYTONA_API_KEY"] if "daytona" in backends else [])]))
    variables = "".join(f"          {name}: ${{{{ secrets.{name} }}}}\n" for name in secrets)
    text = _Template(_WORKFLOW).substitute(
        branches=f"[{_quoted(default)}]" if default else "[main, master] # keep only the default branch",
        # The leading ./ keeps a name that starts with a dash from being read as a flag.
        bench=_quoted("." if bench == top else f"./{bench.relative_to(top)}"),
        sandbox=_BUBBLEWRAP if "local" in backends else "",
        secrets=variables and f"        env:\n{variables}",
    )
    return Workflow(top / _FILE, text, secrets)


def _secrets_of(model: str) -> tuple[str, ...]:
    provider = re.sub(r"[^a-z0-9]", "_", provider_of(model.partition("#")[0]).lower())
    return _SECRETS.get(provider, (f"{provider.upper()}_API_KEY",)) if provider else ()


def _quoted(name: str) -> str:
    if "${{" in name or not name.isprintable():
        raise ConfigError(f"nothing was written, because a workflow cannot hold the name {name!a}; rename it")
    return json.dumps(name, ensure_ascii=False)


def _git(directory: Path, *arguments: str) -> str:
    """Empty if git has no answer."""
    return os.fsdecode(run_git(directory, *arguments).stdout).removesuffix("\n")
