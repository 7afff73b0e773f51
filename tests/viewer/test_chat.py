import json
import re
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect

from miniswen.prompts import observe
from miniswen.protocols import Output
from pytest_lemans.viewer import rendering
from pytest_lemans.viewer.conversation import Call, chat_html, read_conversation
from pytest_lemans.viewer.rendering import Site


def atif(*steps):
    return json.dumps({"steps": steps}).encode()


def reply(message="", *, tool="bash", arguments=None, output="", **fields):
    return {
        "source": "agent",
        "message": message,
        "tool_calls": [{"tool_call_id": "c", "function_name": tool, "arguments": arguments or {"command": "ls"}}],
        "observation": {"results": [{"source_call_id": "c", "content": output}]},
    } | fields


def chat(trajectory, journal=None, prefix="trial"):
    return chat_html(trajectory, journal, star_prefix=prefix, site=Site())


@pytest.fixture
def bare_site(tmp_path, browser_page):
    """Serves chats without a content security policy, so that only escaping stands between a message and the page."""
    shutil.copytree(Path(rendering.__file__).with_name("static"), tmp_path, dirs_exist_ok=True)

    class Handler(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=tmp_path)

        def log_message(self, *arguments):
            server.asked.add(self.path)

    def show(*chats):
        head = '<!doctype html><meta charset="utf-8"><link rel="icon" href="data:,"><select id="theme"></select>'
        for name in ("base", "chat"):
            head += f'<link rel="stylesheet" href="{name}.css"><script src="{name}.js"></script>'
        (tmp_path / "index.html").write_text(head + "".join(chats), encoding="utf-8")
        browser_page.goto(server.url)
        return browser_page

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.show, server.url = set(), show, f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_nothing_an_agent_wrote_runs_or_fetches(bare_site):
    url = bare_site.url
    html = f'"\'></pre><script>window.ran = 1</script><img src="{url}tag" onerror="window.ran = 1">'
    markdown = (
        f"{html}\n\n![a cat]({url}image) [![badge]({url}inner)]({url}page) [a](javascript:window.ran=1) [b](/local) "
        f"[c](data:text/html,x) <javascript:window.ran=1> [empty]() &#x202e;"
        f"\n\n```{html}\n{html}\n```\n\n|a|\n|-:|\n|b|"
    )
    picture = {"type": "image", "source": {"path": f"{url}part"}}
    page = bare_site.show(
        chat(
            atif(
                {"source": "system", "message": markdown},
                {"source": html, "message": [picture, {"type": "text", "text": html * 300}]},
                reply(markdown, reasoning_content=html, arguments={"command": html}, output=html),
                reply(tool=html, arguments={html: html}, extra={"invalid_tool_calls": [html]}),
            ),
            prefix=html,
        )
    )
    page.evaluate("document.querySelectorAll('details').forEach((fold) => { fold.open = true })")
    page.wait_for_load_state("networkidle")

    assert page.evaluate("window.ran") is None
    assert bare_site.asked == {"/", "/base.css", "/base.js", "/chat.css", "/chat.js"}
    assert page.locator(".chat :is(script, img, [onerror], [style])").count() == 0
    links = page.locator(".chat-prose a[href]").evaluate_all("links => links.map((link) => [link.href, link.rel])")
    assert links == [[f"{url}page", "noreferrer nofollow"]] * 2
    assert page.locator(".chat-output").text_content() == html
    assert "[image: a cat]" in page.locator(".chat-agent .chat-prose").text_content()
    assert "\u202e" not in page.content()


def test_each_chat_has_its_own_search_stars_and_links(bare_site):
    steps = atif(
        {"source": "system", "message": "Be brief."},
        reply("**First**", reasoning_content="a Needle (perhaps", metrics={"cost_usd": 0.5}),
        reply("Second", output="needle (found)", metrics={"cost_usd": 0.25}),
    )
    page = bare_site.show(chat(steps, prefix="trial:1"), chat(steps, prefix="trial:2"))
    first, second = page.locator(".chat").all()
    shown = first.locator(".chat-turn:not([hidden]) > header a")
    expect(page.locator("details[open]")).to_have_count(0)

    first.get_by_role("searchbox").fill("NEEDLE (")
    expect(first.get_by_role("status")).to_have_text("2 of 3 messages")
    expect(page.locator("details[open] p")).to_have_text(["a Needle (perhaps"])
    expect(second.locator("[hidden]")).to_have_count(0)
    first.get_by_role("searchbox").fill("")
    expect(page.locator("details[open]")).to_have_count(0)

    first.get_by_label("Star Turn 2").click()
    page.reload()
    first.get_by_label("Starred").check()
    expect(shown).to_have_text(["Turn 2"])
    expect(page.locator("[aria-pressed=true]")).to_have_count(1)
    shown.click()
    expect(shown).to_have_text(["System", "Turn 1", "Turn 2"])
    expect(first.locator(":target .chat-spend")).to_have_text("$0.2500")

    second.get_by_role("img", name="Cost by turn").click(position={"x": 10, "y": 10})
    expect(second.locator(":target strong")).to_have_text("First")


def test_a_real_journal_reads_as_its_trajectory_does(made_runs):
    (file,) = made_runs.rglob("solved*/trajectory.json")
    journal = file.with_name("agent.history.jsonl").read_bytes()
    turns = read_conversation(file.read_bytes(), None).turns

    assert [turn.role for turn in turns] == ["system", "user", "agent", "agent"]
    assert turns[2].calls == [Call("bash", "echo hello > greeting.txt", (), "", 0)]
    assert turns[2].reasoning == "One file will do."
    assert turns[2].cost_usd > 0
    assert read_conversation(None, journal).turns == turns

    killed = read_conversation(file.read_bytes()[:-50], journal[:-20])
    assert killed.turns[:3] == turns[:3]
    assert killed.turns[3].calls[0].output is None
    assert "cannot be shown" in killed.notes[0]
    assert killed.notes[-1] == "Lines of the journal that cannot be read: 1."


def test_a_long_output_shows_both_ends_and_its_exit_code():
    content = observe("c", Output(text="start\n" + "x" * 12_000 + "\nend", exit_code=3))["content"]
    (call,) = read_conversation(atif(reply(output=content)), None).turns[0].calls
    assert re.match(r"start\nx+\n\[2010 characters were not shown to the model]\nx+\nend", call.output)
    assert call.exit_code == 3


def test_other_tools_show_their_arguments_and_results_find_their_calls():
    step = reply(tool="Read", arguments={"path": "a.py", "lines": [1, 2]}, output='{"output": "kept as it is"}')
    step["observation"]["results"].insert(0, {"content": "unasked"})
    assert read_conversation(atif(step), None).turns[0].calls == [
        Call("Read", "", (("path", "a.py"), ("lines", "[1, 2]")), '{"output": "kept as it is"}'),
        Call(output="unasked"),
    ]


def test_scores_only_shows_no_chat():
    assert chat_html(atif(reply("secret")), None, star_prefix="trial", site=Site(scores_only=True)) == ""


@pytest.mark.parametrize("data", [b"", b"\xff\x00", b"[]", b'{"steps": 3}', b"[" * 9000, b"9" * 9000], ids=len)
@pytest.mark.usefixtures("deep_stack")
def test_an_unreadable_trajectory_says_so(data):
    assert "The trajectory cannot be shown" in chat(data, data)


def test_what_is_too_long_is_cut_and_says_so():
    html = chat(atif(reply("x" * 1_000_000, tool_calls=[{}] * 5000)))
    assert len(html) < 150_000
    assert "940,000 characters are left out" in html
    assert "Calls left out of this page: 4800" in html

    endless = read_conversation(atif(*[{}] * 100_000), None)
    assert len(endless.turns) == 16_000
    assert "too long for one page" in endless.notes[0]


ANYTHING = st.sampled_from(
    [None, True, -1, 2, 10**400, float("nan"), "", "agent", "tool", "bash", "<i>\ud800\x1b", "{", [], [[]], {"<i>": {}}]
)


def shaped(*names, **parts):
    return ANYTHING | st.fixed_dictionaries({}, optional=dict.fromkeys(names, ANYTHING) | parts)


def several(part):
    return ANYTHING | st.lists(part, max_size=2)


STEP = shaped(
    *["source", "role", "content", "thinking", "reasoning_content", "tool_call_id"],
    message=several(shaped("type", "text", source=shaped("path"))),
    tool_calls=several(shaped("tool_call_id", "function_name", "id", "name", arguments=shaped("command"))),
    observation=shaped(results=several(shaped("source_call_id", "content", extra=shaped("exit_code")))),
    metrics=shaped("prompt_tokens", "completion_tokens", "cached_tokens", "cost_usd"),
    extra=shaped("invalid_tool_calls"),
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(STEP, min_size=3, max_size=6))
def test_steps_of_any_shape_become_text(steps):
    from_trajectory = chat(atif(*steps))
    assert from_trajectory.count("<article") == len(steps)
    for html in (from_trajectory, chat(None, "\n".join(map(json.dumps, steps)).encode())):
        assert not re.search(b"<i>|\x1b", html.encode())
