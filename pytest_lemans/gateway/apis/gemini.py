"""Gemini's generateContent.

It is translated here: litellm's adapter gives every call of one tool the same id, and drops all but the first part of
the system instruction.
"""

import json
from collections.abc import Iterator
from typing import Any

from pydantic.alias_generators import to_camel

from miniswen.provider.pricing import Tokens
from pytest_lemans.gateway.apis.common import Call, Json, Memory, Refusal, event, objects, refused, require
from pytest_lemans.results.files import as_dict

_HARMLESS = ("contents", "systemInstruction", "tools", "toolConfig", "generationConfig")
_SETTINGS = {
    "temperature": "temperature",
    "topP": "top_p",
    "maxOutputTokens": "max_tokens",
    "stopSequences": "stop",
    "candidateCount": "n",
    "seed": "seed",
    "presencePenalty": "presence_penalty",
    "frequencyPenalty": "frequency_penalty",
}
_READ = ("responseMimeType", "responseSchema", "responseJsonSchema", "thinkingConfig", "responseModalities")
_CHOICES = {"ANY": "required", "NONE": "none"}
_ENDINGS = {"length": "MAX_TOKENS", "content_filter": "SAFETY"}
# Google's JSON takes the URL-safe alphabet too, and its client sends that.
_STANDARD_BASE64 = str.maketrans("-_", "+/")


class GeminiCall(Call):
    # Its client takes a comment for an error.
    ping = b"\n"
    overflow = "the input token count exceeds the maximum number of tokens allowed"

    def __init__(self, request: Json, path: str, memory: Memory) -> None:
        request = _camel(request)
        super().__init__(_camel(request.get("generateContentRequest")) or request, path, memory)
        self.model, _, method = path.rpartition("models/")[2].rpartition(":")
        self.streaming = method.startswith("stream")
        self.keep(_HARMLESS, ("cachedContent",))
        self._settings = _camel(self.request.get("generationConfig"))
        require(self._settings, "responseModalities", (["TEXT"], []))
        self.ignored += [name for name in self._settings if name not in (*_SETTINGS, *_READ)]

    def as_chat(self) -> Json:
        chat = {ours: self._settings.get(theirs) for theirs, ours in _SETTINGS.items()}
        chat |= {"messages": list(self._messages()), "response_format": self._format()}
        calling = _camel(_camel(self.request.get("toolConfig")).get("functionCallingConfig"))
        allowed = calling.get("allowedFunctionNames")
        chat["tools"] = [tool for tool in self._tools() if not allowed or tool["function"]["name"] in allowed]
        chat["tool_choice"] = _CHOICES.get(str(calling.get("mode")).upper())
        level = _camel(self._settings.get("thinkingConfig")).get("thinkingLevel")
        return chat | {"reasoning_effort": level and str(level).lower()}

    def _messages(self) -> Iterator[Json]:
        for content in objects(self.request, "systemInstruction"):
            yield {"role": "system", "content": "\n".join(str(part.get("text", "")) for part in _parts(content))}
        unanswered: list[Json] = []
        for number, content in enumerate(objects(self.request, "contents")):
            said: list[Json] = []
            calls: list[Json] = []
            media: list[Json] = []
            for part in _parts(content):
                if call := as_dict(part.get("functionCall")):
                    function = {"name": call.get("name"), "arguments": json.dumps(call.get("args") or {})}
                    call_id = call.get("id") or f"call_{number}_{len(calls)}"
                    calls.append({"id": call_id, "type": "function", "function": function})
                elif answer := as_dict(part.get("functionResponse")):
                    result = json.dumps(answer.get("response"), ensure_ascii=False)
                    yield {"role": "tool", "tool_call_id": _answered(answer, unanswered), "content": result}
                    media += map(_content_of, _parts(answer))
                elif not part.get("thought") and part.keys() - {"thoughtSignature"} and part.get("text") != "":
                    said.append(_content_of(part))
            if content.get("role") == "model":
                unanswered = [*unanswered, *calls]
                text = "".join(part.get("text", "") for part in said)
                if text or calls:
                    yield {"role": "assistant", "content": text or None, **({"tool_calls": calls} if calls else {})}
            elif media or said:
                yield {"role": "user", "content": [*media, *said]}

    def _tools(self) -> Iterator[Json]:
        for tool in map(_camel, objects(self.request, "tools")):
            for name in tool.keys() - {"functionDeclarations"}:
                raise refused(f"the provider-side tool {name}")
            for declared in map(_camel, objects(tool, "functionDeclarations")):
                schema = declared.get("parametersJsonSchema") or _json_schema(declared.get("parameters"))
                function = {"name": declared.get("name"), "description": declared.get("description", "")}
                function["parameters"] = schema or {"type": "object", "properties": {}}
                yield {"type": "function", "function": function}

    def _format(self) -> Json | None:
        if schema := self._settings.get("responseJsonSchema") or _json_schema(self._settings.get("responseSchema")):
            return {"type": "json_schema", "json_schema": {"name": "response", "schema": schema}}
        return {"type": "json_object"} if self._settings.get("responseMimeType") == "application/json" else None

    def reply(self, completion: Json) -> Json:
        tokens = Tokens.of(as_dict(completion.get("usage")))
        usage = {
            "promptTokenCount": tokens.input,
            "cachedContentTokenCount": tokens.cached,
            "candidatesTokenCount": tokens.output - tokens.reasoning,
            "thoughtsTokenCount": tokens.reasoning,
            "totalTokenCount": tokens.input + tokens.output,
        }
        candidates = [_candidate(index, choice) for index, choice in enumerate(completion["choices"])]
        head = {"responseId": completion.get("id"), "modelVersion": completion.get("model")}
        return head | {"candidates": candidates, "usageMetadata": usage}

    def events(self, reply: Json) -> Iterator[bytes]:
        yield event(reply)

    @classmethod
    def error(cls, refusal: Refusal) -> Json:
        return {"error": {"code": 400, "status": "INVALID_ARGUMENT", "message": cls.words(refusal)}}


def _candidate(index: int, choice: Json) -> Json:
    message = choice["message"]
    parts: list[Json] = [{"text": message["content"]}] if message.get("content") else []
    for call in message.get("tool_calls") or ():
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"] or "{}")
        if not isinstance(arguments, dict):
            raise ValueError(f"the arguments for {name} are not an object")
        parts.append({"functionCall": {"id": call["id"], "name": name, "args": arguments}})
    content = {"role": "model", "parts": parts or [{"text": ""}]}
    return {"index": index, "content": content, "finishReason": _ENDINGS.get(choice.get("finish_reason", ""), "STOP")}


def _answered(answer: Json, unanswered: list[Json]) -> Any:
    """The id of the call. Ids are optional in this API, so the earliest open call of that name will do."""
    by_id = [call for call in unanswered if call["id"] == answer.get("id")]
    for call in by_id or (call for call in unanswered if call["function"]["name"] == answer.get("name")):
        unanswered.remove(call)
        return call["id"]
    raise Refusal("invalid_request", f"the result of {answer.get('name')} follows no call of it")


def _content_of(part: Json) -> Json:
    if "text" in part:
        return {"type": "text", "text": part["text"]}
    if not (inline := _camel(part.get("inlineData"))):
        raise refused(f"a part with {', '.join(part)}")
    kind = str(inline.get("mimeType"))
    # Sound and film have prices of their own.
    if kind.startswith(("audio/", "video/")):
        raise refused(f"data of type {kind}")
    url = f"data:{kind};base64,{str(inline.get('data')).translate(_STANDARD_BASE64)}"
    if kind.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "file", "file": {"file_data": url}}


def _json_schema(schema: Any) -> Any:
    """From Google's dialect, which has its types in capitals and `nullable`."""
    if not isinstance(schema, dict):
        return schema
    result = {name: value for name, value in _camel(schema).items() if name not in ("nullable", "propertyOrdering")}
    if kind := str(result.get("type", "")).lower():
        result["type"] = [kind, "null"] if schema.get("nullable") else kind
    if "properties" in result:
        result["properties"] = {name: _json_schema(each) for name, each in as_dict(result["properties"]).items()}
    if "items" in result:
        result["items"] = _json_schema(result["items"])
    if "anyOf" in result:
        result["anyOf"] = [_json_schema(each) for each in result["anyOf"]]
    return result


def _parts(content: Json) -> list[Json]:
    return [_camel(part) for part in objects(content, "parts")]


def _camel(fields: Any) -> Json:
    """Google's JSON takes every name in snake case too."""
    given = as_dict(fields).items()
    return {to_camel(name) if "_" in name else name: value for name, value in given if value is not None}
