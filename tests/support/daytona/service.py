"""The stand-in's state, which tests read and set."""

import threading
from collections import Counter

from pytest_lemans.sandboxes.local.sandbox import remove_tree
from tests.support.daytona import files, processes  # noqa: F401 (they register their routes)
from tests.support.daytona.faults import Fault
from tests.support.daytona.snapshots import new_snapshot
from tests.support.daytona.volumes import new_volume
from tests.support.daytona.wire import API_KEY, Handler
from tests.support.servers import ADDRESS, Server


class StandIn:
    def __init__(self):
        self.lock = threading.RLock()
        self.sandboxes = {}
        """By id, until deleted. Each has `labels`, `env`, `state`, `network`, `request` and `machine`."""
        self.volumes = {}
        """By name. Each has a host `folder`."""
        self.created = []
        self._of_earlier_tests = set()
        self.reset()
        self._server = server = Server((ADDRESS, 0), Handler)
        server.service = self
        self.url = f"http://{ADDRESS}:{server.server_address[1]}"
        self.environment = {"DAYTONA_API_URL": f"{self.url}/api", "DAYTONA_API_KEY": API_KEY}
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def reset(self):
        self._of_earlier_tests.update(sandbox.id for sandbox in self.created)
        for sandbox_id in list(self.sandboxes):
            self.kill(sandbox_id)
        while self.volumes:
            remove_tree(self.volumes.popitem()[1].folder)

        self.snapshots = {}
        """SnapshotDto by name."""
        self.builds = []
        """The CreateSnapshot of every build."""
        self.created = []
        """Every sandbox, deleted ones included."""
        self.commands = []
        """The text of every command that really ran."""
        self.calls = []
        """Every request, as a line such as `POST /sandbox`."""
        self.defects = []
        """Tracebacks of the stand-in's own failures."""
        self.faults = []
        self.looks = Counter()

        self.quota = None
        """How many sandboxes may run at once."""
        self.snapshot_quota = 30
        """How many snapshots may be active or on their way."""
        self.quota_status = 400
        """The service has refused with both 400 and 403."""
        self.enforces_network = True
        """If not, a new sandbox's settings are accepted and ignored, and a change is refused."""
        self.build_polls = 0
        """For how many replies a snapshot is still building."""
        self.build_error = None
        self.build_log = "Building the image\n"
        self.start_error = None
        """The reason with which new sandboxes go into the error state."""
        self.writable = ()
        """More folders that new sandboxes can write."""
        self.page_size = 100

    def inject(self, kind, route="", **when):
        """See `Fault`, which it returns. `faults.clear()` ends them all."""
        fault = Fault(kind, route, **when)
        self.faults.append(fault)
        return fault

    def kill(self, sandbox_id):
        """Destroy a sandbox, as the end of its lifetime does."""
        with self.lock:
            sandbox = self.sandboxes.pop(sandbox_id, None)
            if not sandbox:
                return
            sandbox.state = "destroyed"
        sandbox.halt("destroyed")

    def add_snapshot(self, name, state="active", **fields):
        self.snapshots[name] = new_snapshot(name, state, **fields)
        return self.snapshots[name]

    def add_volume(self, name):
        """Returns its host folder. The volume may exist already."""
        with self.lock:
            if name not in self.volumes:
                self.volumes[name] = new_volume(name, "ready")
            return self.volumes[name].folder

    def serve(self, connection):
        connection.setblocking(True)
        self._server.process_request(connection, connection.getsockname())

    def note_call(self, line, text):
        with self.lock:
            # A thread of an earlier test may still be talking to its sandbox.
            if not self._of_earlier_tests.isdisjoint(line.split("/")):
                return None
            self.calls.append(line)
            return next((fault for fault in self.faults if fault.strikes(line, text)), None)
