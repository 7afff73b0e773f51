"""Asks the agents and the gateway what a run would ask them before its first trial. No model is called."""

from collections.abc import Iterator, Mapping

from pytest_lemans.agents.protocol import Agent
from pytest_lemans.authoring.doctor.diagnosis import Diagnosis, explained
from pytest_lemans.bench.task import Bench, Prices, Task
from pytest_lemans.errors import ConfigError, GatewayError, UnsupportedError
from pytest_lemans.gateway.client import GatewayClient
from pytest_lemans.gateway.process import GatewayProcess
from pytest_lemans.text import listed

_Priced = dict[tuple[str, Prices | None], None]

# With this the gateway has nothing to say of a price, so what it says is of the name or the key.
_ANY_PRICE = Prices(0, 0)
_MOST_SHOWN = 5


def examine_agents(bench: Bench, agents: Mapping[str, type[Agent]]) -> Iterator[Diagnosis]:
    problems: dict[str, dict[str, None]] = {}
    priced: _Priced = {}
    for task, model in _entrants(bench):
        found = problems.setdefault(task.agent.name, {})
        try:
            agent = _built(task, model, agents)
            if model and agent.uses_gateway:
                priced[model, task.agent.prices_of(model)] = None
            agent.check(task)
        except UnsupportedError:
            # It has been reported as skipped.
            continue
        except Exception as error:
            found[explained(error)] = None
    for name, found in problems.items():
        if not found:
            yield Diagnosis(f"agent {name}", "ok", "It accepts every task.")
            continue
        more = [f"and {len(found) - _MOST_SHOWN} more"] if len(found) > _MOST_SHOWN else []
        yield Diagnosis(f"agent {name}", "FAILED", "\n".join([*list(found)[:_MOST_SHOWN], *more]))
    if priced:
        try:
            yield from _examine_models(priced)
        except GatewayError as error:
            yield Diagnosis("gateway", "FAILED", str(error))


def _entrants(bench: Bench) -> Iterator[tuple[Task, str | None]]:
    for variant, models in bench.variants.items() or [(None, bench.models)]:
        for task in bench.tasks:
            yield from ((task.as_variant(variant), model) for model in models or [None])


def _built(task: Task, model: str | None, agents: Mapping[str, type[Agent]]) -> Agent:
    kind = agents.get(task.agent.name)
    if kind is None:
        fix = f"Set agent.name to one of {listed(agents, most=50)}, or load its extension with --require."
        raise ConfigError(f"There is no such agent. {fix}")
    if kind.uses_model and model is None:
        raise ConfigError("It needs a model. Set agent.model in the bench file.")
    return kind(task.agent, model)


def _examine_models(priced: _Priced) -> Iterator[Diagnosis]:
    process = GatewayProcess.start()
    try:
        gateway = GatewayClient(process.address)
        yield from dict.fromkeys(_examine_model(gateway, model, prices) for model, prices in priced)
    finally:
        process.stop()


def _examine_model(gateway: GatewayClient, model: str, prices: Prices | None) -> Diagnosis:
    subject = f"model {model}"
    access, anything = _refusal(gateway, model, _ANY_PRICE), _refusal(gateway, model, prices)
    if refusals := list(dict.fromkeys(filter(None, (access, anything)))):
        if access == anything and prices is None:
            refusals.append("Its price can be checked once that is mended.")
        return Diagnosis(subject, "FAILED", "\n".join(refusals))
    price = "agent.prices prices it" if prices else "its calls can be priced"
    return Diagnosis(subject, "ok", f"No key is missing, and {price}. Only a run shows whether a key is valid.")


def _refusal(gateway: GatewayClient, model: str, prices: Prices | None) -> str | None:
    try:
        gateway.check(model, prices)
    except ConfigError as error:
        return str(error)
    return None
