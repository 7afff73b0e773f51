"""What containers use of the processor, and moving busy ones away from each other."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from docker import APIClient
from docker.utils import version_gte

from pytest_lemans.errors import SandboxError
from pytest_lemans.sandboxes.docker.engine import API_OF_ENGINE_25, engine_errors

_GROUPS = Path("/sys/fs/cgroup")


class CpuMeter:
    """Reads the container's control group if this machine has it, and otherwise asks the engine."""

    def __init__(self, api: APIClient, container: str) -> None:
        self._api = api
        self._container = container
        self._read: Callable[[], float | None] | None = None

    def seconds(self) -> float | None:
        """None where it cannot be read, so that an engine that is too busy to answer does not look idle."""
        with suppress(SandboxError, LookupError, ValueError), engine_errors("measuring the container"):
            self._read = self._read or self._reader()
            return self._read()
        return None

    def _reader(self) -> Callable[[], float | None]:
        facts = self._api.inspect_container(self._container)
        if not facts["State"]["Running"]:
            return lambda: None
        with suppress(OSError):
            for line in Path(f"/proc/{facts['State']['Pid']}/cgroup").read_text().splitlines():
                _, controllers, group = line.split(":", 2)
                # On another machine's engine, the number is that of some other process.
                if facts["Id"] not in group:
                    continue
                if "cpuacct" in controllers.split(",") and (old := _GROUPS / f"cpuacct{group}/cpuacct.usage").exists():
                    return lambda: int(old.read_text()) / 1e9
                if not controllers and (new := _GROUPS / f".{group}/cpu.stat").exists():
                    return lambda: int(new.read_text().partition("usage_usec")[2].split()[0]) / 1e6
        # Older engines answer only when their collector comes round, once a second.
        return self._ask if version_gte(self._api.api_version, API_OF_ENGINE_25) else lambda: None

    def _ask(self) -> float:
        figures = self._api.stats(self._container, stream=False, one_shot=True)
        return float(figures["cpu_stats"]["cpu_usage"]["total_usage"]) / 1e9


_PAUSE = 0.25
_BUSY = 0.02
"""Of one core. It is low, since each of many that crowd on a core gets little."""


@dataclass
class _Pinned:
    meter: CpuMeter
    cores: set[int]
    used: float = math.inf


class Balancer:
    """The kernel moves no process off its container's cores, so two could share one while another idles."""

    def __init__(self, api: APIClient, cores: int) -> None:
        self._api = api
        self._cores = range(cores)
        self._pinned: dict[str, _Pinned] = {}
        self._lock = threading.Lock()
        self._is_watching = False

    def add(self, container: str, meter: CpuMeter, cores: Sequence[int]) -> None:
        with self._lock:
            self._pinned[container] = _Pinned(meter, set(cores))
            if len(self._pinned) > 1 and not self._is_watching:
                self._is_watching = True
                threading.Thread(target=self._watch, daemon=True).start()

    def discard(self, container: str) -> None:
        with self._lock:
            self._pinned.pop(container, None)

    def _watch(self) -> None:
        were_busy: set[str] = set()
        while True:
            with self._lock:
                if len(pinned := self._pinned.copy()) < 2:
                    self._is_watching = False
                    return
            busy = {name for name, each in pinned.items() if _has_worked(each)}
            # A move costs as much as a short command, so only lasting work counts.
            self._spread({name: pinned[name] for name in busy & were_busy})
            were_busy = busy
            time.sleep(_PAUSE)

    def _spread(self, busy: dict[str, _Pinned]) -> None:
        load = Counter(core for each in busy.values() for core in each.cores)
        for name, each in busy.items():
            crowded = max(each.cores, key=load.__getitem__)
            quiet = min((core for core in self._cores if core not in each.cores), key=load.__getitem__)
            if load[crowded] - load[quiet] < 2:
                continue
            cores = each.cores - {crowded} | {quiet}
            try:
                with engine_errors("moving the container"):
                    self._api.update_container(name, cpuset_cpus=",".join(map(str, sorted(cores))))
            except SandboxError:
                # It has ended, or the engine lacks that core.
                self.discard(name)
            else:
                each.cores = cores
                load.update({crowded: -1, quiet: 1})


def _has_worked(pinned: _Pinned) -> bool:
    before, pinned.used = pinned.used, pinned.meter.seconds() or 0
    return pinned.used - before > _BUSY * _PAUSE


_making = threading.Lock()
_balancer = cache(Balancer)


def balancer_of(api: APIClient, cores: int) -> Balancer:
    """One for all the sandboxes that this process has on an engine."""
    with _making:
        return _balancer(api, cores)
