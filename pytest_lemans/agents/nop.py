"""The agent that does nothing. A sound task gives it 0."""

from pytest_lemans.agents.protocol import Agent, AgentContext, AgentResponse


class NopAgent(Agent):
    def run(self, context: AgentContext) -> AgentResponse:
        return AgentResponse()
