"""What the harness asks of an agent, and what it gives it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from pytest_lemans.bench.task import AgentSettings, Step, Task
from pytest_lemans.gateway.client import Grant
from pytest_lemans.results.model import OutcomeName, Usage
from pytest_lemans.sandboxes.protocol import Sandbox

SKILLS_DIRECTORY = "/var/lib/lemans/skills"
"""Has a folder for each skill of the agent, the task's and the bench's alike."""


@dataclass(frozen=True)
class AgentContext:
    """One step of one trial."""

    task: Task
    """The task, with the settings of this step."""
    step: Step
    """Its `instruction` is what the agent is to do."""
    sandbox: Sandbox
    """Every command is cut off at the step's time limit; after it, `exec` returns a timeout at once.

    A program that calls the gateway itself is run with `timeout=math.inf`. It then gets back the time that the gateway
    waits for the provider.
    """
    session_id: str
    """Names the conversation, for a trajectory."""
    elapsed: Callable[[], float]
    """Seconds that count against `agent.timeout`: waits for the provider's rate limits and retries do not."""
    journal: Callable[[Mapping[str, Any]], None]
    """Appends one JSON record to disk at once, so that a killed trial keeps its history."""
    grant: Grant | None = None
    """For an agent that `uses_model`: the gateway's unix `socket`, and a `token` for it."""
    cost_limit: float | None = None
    """What the earlier steps left of the trial's cost limit. The spend of a recovered `history` counts against it."""
    history: str | None = None
    """For a `recoverable` agent: the `raw_result` of a conversation to continue."""


@dataclass(frozen=True)
class AgentResponse:
    """How a step ended."""

    outcome: OutcomeName = "completed"
    """An outcome that is not scored makes the trial invalid; the files below are stored all the same."""
    detail: str | None = None
    """The cause in words."""
    usage: Usage | None = None
    """Only for spend that did not pass the gateway, which meters its own. Without `cost_usd`, the trial is invalid."""
    trajectory: Mapping[str, Any] | None = None
    """In ATIF. Without it, one is made from the calls through the gateway."""
    raw_result: str | None = None
    """Stored as `agent.result.json`. A `recoverable` agent gets it back as `history`."""
    artifacts: Mapping[str, bytes] = field(default_factory=dict)
    """Files to store with the trial, by name."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """A few short facts for the result, such as the program's version."""
    stops_run: bool = False
    """Every other trial would meet the fault in `detail` too, as when an account is out of credit."""


class Agent(Protocol):
    """Built once for each trial. Subclass it to inherit the defaults. Several run at once in one process."""

    uses_model: ClassVar[bool] = False
    """Whether it needs a model. It then gets `context.grant`, and the gateway meters its calls."""
    recoverable: ClassVar[bool] = False
    """Whether it can continue from `AgentContext.history`."""
    keeps_history: ClassVar[bool] = False
    """Whether it journals every turn and returns its trajectory, so that its model calls need no recording."""

    def __init__(self, settings: AgentSettings, model: str | None) -> None:
        """May raise `ConfigError`. It touches nothing: one is also built to check each task before the run."""
        return

    @property
    def uses_gateway(self) -> bool:
        """Whether it gets a grant. An agent that reaches its model some other way reports its own `usage`."""
        return self.uses_model

    @property
    def takes_mcp_servers(self) -> bool:
        """Whether it uses `context.task.agent.mcp_servers`. If not, a task that has some is skipped."""
        return False

    @property
    def takes_skills(self) -> bool:
        """Whether it uses the skills in `/var/lib/lemans/skills`. If not, a task that has some is skipped."""
        return False

    def check(self, task: Task) -> None:
        """Called for each task before the run. A `ConfigError` stops the run, and an `UnsupportedError` skips
        the task.
        """
        return

    def install(self, task: Task, sandbox: Sandbox) -> None:
        """Prepare the sandbox, as root and under the setup phase's network."""
        return

    def run(self, context: AgentContext) -> AgentResponse:
        """Work on one step. Commands run as the task's agent user. A `SandboxError` makes the trial invalid."""
