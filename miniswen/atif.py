"""A run in ATIF, the Agent Trajectory Interchange Format."""

from __future__ import annotations

from typing import Any

from miniswen import __version__
from miniswen.loop import MAX_FORMAT_ERRORS, Limits
from miniswen.prompts import DEFAULT, Prompts
from miniswen.protocols import Message
from miniswen.result import Result

_EXTRAS = ("finish_reason", "provider", "invalid_tool_calls", "lost_replies", "provider_error")


def trajectory(
    result: Result, *, session_id: str, model: str, limits: Limits, max_output_tokens: int, prompts: Prompts = DEFAULT
) -> dict[str, Any]:
    history = result.history
    config = {
        "system_template": prompts.system_template,
        "instance_template": prompts.instance_template,
        "step_limit": limits.steps,
        "cost_limit": limits.cost_usd,
        "wall_time_limit_seconds": limits.seconds,
        "exec_timeout_seconds": limits.command_seconds,
        "max_output_tokens": max_output_tokens,
        "max_consecutive_format_errors": MAX_FORMAT_ERRORS,
    }
    return {
        "schema_version": "ATIF-v1.7",
        "session_id": session_id,
        "agent": {"name": "miniswen", "version": __version__, "model_name": model, "extra": {"agent_config": config}},
        "steps": _steps(history.messages, model),
        "notes": "total_steps counts model turns. System and user messages are steps too, but not turns.",
        "final_metrics": _present(
            total_prompt_tokens=history.tokens("prompt_tokens"),
            total_completion_tokens=history.tokens("completion_tokens"),
            total_cached_tokens=history.tokens("cached_tokens"),
            total_cost_usd=history.cost_usd,
            total_steps=history.steps,
            extra=_if_positive("total_reasoning_tokens", history.tokens("thinking_tokens")),
        ),
        "extra": {"status": result.status, "submission": result.submission},
    }


def _steps(messages: list[Message], model: str) -> list[dict[str, Any]]:
    steps: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] == "tool":
            steps[-1].setdefault("observation", {"results": []})["results"].append(_observed(message))
            continue
        step = {"step_id": len(steps) + 1, "source": message["role"], "message": message["content"]}
        if message["role"] == "assistant":
            step.update(_agent_fields(message, model))
        steps.append(step)
    return steps


def _agent_fields(message: Message, model: str) -> dict[str, Any]:
    metrics = message["metrics"]
    return _present(
        source="agent",
        timestamp=message["timestamp"],
        model_name=model,
        llm_call_count=1,
        reasoning_content=message.get("thinking"),
        tool_calls=[
            {"tool_call_id": call["id"], "function_name": call["name"], "arguments": call["arguments"]}
            for call in message.get("tool_calls", ())
        ],
        metrics=_present(
            **{name: metrics[name] for name in ("prompt_tokens", "completion_tokens", "cached_tokens", "cost_usd")},
            extra=_present(
                completion_tokens_details=_if_positive("reasoning_tokens", metrics["thinking_tokens"]),
                prompt_tokens_details=_if_positive("cached_tokens", metrics["cached_tokens"]),
            ),
        ),
        extra=_present(**{name: message.get(name) for name in _EXTRAS}),
    )


def _observed(message: Message) -> dict[str, Any]:
    return {
        "source_call_id": message["tool_call_id"],
        "content": message["content"],
        "extra": {"exit_code": message["observation"]["exit_code"]},
    }


def _present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, [], {})}


def _if_positive(name: str, count: int | None) -> dict[str, int] | None:
    return {name: count} if count else None
