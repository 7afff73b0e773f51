# A GitHub Actions workflow that splits a run over three machines. The tests run its `pytest` and `lemans gate`
# commands; it has not run on GitHub itself. Its artifacts can give a task away, so keep the repository private.
on: workflow_dispatch
jobs:
  shard:
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: pip install -r requirements.txt # it names pytest-lemans
      - run: |
          sudo apt-get update && sudo apt-get install -y bubblewrap
          sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      # An unsolved trial does not fail its shard: the gate judges the whole run.
      - run: >-
          pytest --lemans-bench=bench -n 2 --lemans-shard=${{ matrix.shard }}/3 --lemans-max-cost=30
          --lemans-fail-under=0 --junit-xml=runs/junit-${{ matrix.shard }}.xml
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
      - uses: actions/upload-artifact@v4
        if: always()
        with: {name: "runs-${{ matrix.shard }}", path: runs}

  gate:
    needs: shard
    if: always()
    runs-on: ubuntu-24.04
    permissions: {contents: read, checks: write}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: pip install -r requirements.txt
      - uses: actions/download-artifact@v4
        with: {pattern: "runs-*", path: runs, merge-multiple: true}
      - run: lemans gate runs --fail-under 0.8
      - run: cat runs/summary.md >> "$GITHUB_STEP_SUMMARY"
        if: always() && hashFiles('runs/summary.md')
      - uses: mikepenz/action-junit-report@v5
        if: always()
        with: {report_paths: "runs/junit-*.xml"}
