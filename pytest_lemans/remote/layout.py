"""The names that the launcher, an orchestrator and the vault's readers agree on.

The vault holds a folder for each run, named by its id:

    manifest.json         the gem's keys; written at launch, and again when the run ends and when it is pulled
    trials/<trial>.tar.gz one for each trial, as soon as it finishes; its paths are relative to the runs directory
    run.log, report.csv   when the run ends
    runs.tar.gz           when the run ends: the whole runs directory, below a top folder `runs`

The volume is an object store, so a file is written whole, and never renamed or appended to. A reader must expect a
file that is still incomplete.
"""

LABEL = "lemans-remote"
"""Is `1` on every orchestrator."""
RUN_ID_LABEL = f"{LABEL}/run-id"
STATUS_LABEL = f"{LABEL}/status"
STARTED_AT_LABEL = f"{LABEL}/started-at"
HELPER_LABEL = "lemans-remote-helper"

RUNNING, SUCCESS, FAILED = "running", "success", "failed"

VOLUME = "lemans-remote-runs"
VAULT = "/vault"
MANIFEST = "manifest.json"
TRIALS = "trials"
RUNS_ARCHIVE = "runs.tar.gz"

BENCH = "/task"
"""Empty or missing in an orchestrator that never received its bench."""
LOG = "/tmp/lemans-remote-run.log"
REQUIRES = "/tmp/lemans-remote-requires"
