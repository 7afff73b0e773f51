"""The entry point of `lemans-remote`."""

import argparse
from collections.abc import Sequence

from pytest_lemans.commandline import Command, add_commands, execute, positive
from pytest_lemans.remote import launch_commands, vault_commands

# In the order of `lemans-remote --help`.
COMMANDS: dict[str, Command] = {
    "provision": (launch_commands.declare_provision, launch_commands.provision_command),
    "run": (launch_commands.declare_run, launch_commands.run_command),
    "restart": (launch_commands.declare_restart, launch_commands.restart_command),
    "status": (vault_commands.declare_status, vault_commands.status_command),
    "logs": (vault_commands.declare_logs, vault_commands.logs_command),
    "pull-runs": (vault_commands.declare_pull_runs, vault_commands.pull_runs_command),
    "drop-orphans": (vault_commands.declare_drop_orphans, vault_commands.drop_orphans_command),
    "clobber": (vault_commands.declare_clobber, vault_commands.clobber_command),
    "snapshots": (vault_commands.declare_snapshots, vault_commands.snapshots_command),
    "deprovision": (vault_commands.declare_deprovision, vault_commands.deprovision_command),
}


def main(arguments: Sequence[str] | None = None) -> int:
    return execute("lemans-remote", "Run the harness itself in Daytona sandboxes.", declare, arguments)


def declare(parser: argparse.ArgumentParser) -> None:
    for command in add_commands(parser, COMMANDS):
        shape = command.add_argument_group("the orchestrators' shape, which picks the snapshot")
        shape.add_argument("--cpus", type=positive, default=2, metavar="N", help="An orchestrator's cores. Default: 2.")
        shape.add_argument("--memory", type=positive, default=4, metavar="GIB", help="Its memory. Default: 4.")
        shape.add_argument("--disk", type=positive, default=10, metavar="GIB", help="Its disk. Default: 10.")
