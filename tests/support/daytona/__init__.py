"""A stand-in for Daytona's service, which the real SDK talks to over HTTP. `service.StandIn` lists what tests use."""

import atexit
import functools


@functools.cache
def stand_in():
    # The SDK's models are slow to import.
    from tests.support.daytona.service import StandIn

    service = StandIn()
    atexit.register(service.reset)
    return service
