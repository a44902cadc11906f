"""The real Codex CLI and Claude Code finish a tool loop, on scripted answers and real templates."""

import itertools
import json
import math
import re
import sys

import pytest

from tests.api.chat_servers import marked_model
from tests.offline.namespace import ROOT, run_confined
from tests.support.templates import real_template

PROGRAMS = ROOT / "build/agents/node_modules/.bin"
TASK, LAST_WORDS = "Follow the notes.", "The notes end at the harbour."
FILES = {"first.txt": "Go past the lighthouse.", "second.txt": "Stop at the harbour."}
PATCH = "*** Begin Patch\n*** Add File: third.txt\n+Home\n*** End Patch\n"


def json_call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def xml_call(name, arguments):
    lines = [f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items()]
    return f"<tool_call>\n<function={name}>\n{''.join(lines)}</function>\n</tool_call>"


# How each template's models write their reasoning, and a call.
STYLES = {
    "qwen3": ("<think>\nOne step more.\n</think>\n\n", json_call),
    "qwen3_6": ("One step more.\n</think>\n\n", xml_call),
}


def codex(model, calls):
    settings = [
        'model_provider="tgi"',
        'model_providers.tgi={name="tgi",base_url="SERVER_URL/v1",wire_api="responses"}',
        "analytics.enabled=false",
        "check_for_update_on_startup=false",
    ]
    command = [str(PROGRAMS / "codex"), "exec", "--skip-git-repo-check", "-m", model]
    command += [part for setting in settings for part in ("-c", setting)]
    return {"command": [*command, TASK], "variables": {}, "calls": calls}


def claude(calls):
    variables = {
        "ANTHROPIC_BASE_URL": "SERVER_URL",
        "ANTHROPIC_API_KEY": "none",
        "ANTHROPIC_MODEL": "local",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    command = [str(PROGRAMS / "claude"), "-p", TASK]
    return {"command": command, "variables": variables, "calls": calls}


# Each call: the tool, its arguments, and a piece of its result.
AGENTS = {
    "codex": codex(
        "local",
        [
            ("exec_command", {"cmd": "cat first.txt"}, FILES["first.txt"]),
            ("goals__get_goal", {}, '"goal":null'),
            ("exec_command", {"cmd": "cat second.txt"}, FILES["second.txt"]),
        ],
    ),
    # For a model that it knows, Codex has a custom tool and a tool search.
    "codex-custom": codex(
        "gpt-5.5",
        [
            ("apply_patch", {"input": PATCH}, "approval request failed"),
            ("tool_search", {"query": "current goal"}, '{"name": "goals__get_goal"'),
            ("goals__get_goal", {}, '"goal":null'),
            ("exec_command", {"cmd": "cat second.txt"}, FILES["second.txt"]),
        ],
    ),
    "claude": claude(
        [
            ("Read", {"file_path": "first.txt"}, FILES["first.txt"]),
            ("Bash", {"command": "cat second.txt"}, FILES["second.txt"]),
            ("ToolSearch", {"query": "select:CronList"}, '{"name": "CronList"'),
            ("CronList", {}, "No scheduled jobs"),
        ]
    ),
}


def script(calls, template):
    reasoning, write = STYLES[template]
    answers = [*(write(name, arguments) for name, arguments, _ in calls), LAST_WORDS]
    return [reasoning + answer for answer in answers]


def play(template, folder):
    if not all((PROGRAMS / name).exists() for name in ("codex", "claude")):
        pytest.skip("needs Codex CLI and Claude Code in build/agents, where .ci/run installs them")
    (folder / "project").mkdir()
    for name, text in FILES.items():
        (folder / "project" / name).write_text(text)
    model = marked_model(folder / "model")
    (model / "chat_template.jinja").write_bytes(real_template(template).read_bytes())
    agents = {
        name: agent | {"script": script(agent["calls"], template)} for name, agent in AGENTS.items()
    }
    plan = {"flags": ["--model-id", str(model)], "agents": agents}
    (folder / "plan.json").write_text(json.dumps(plan))
    done = run_confined([sys.executable, "-m", "tests.agents.scene"], folder)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("template", STYLES)
def test_agents_finish_a_tool_loop_and_reuse_their_prompts(template, tmp_path):
    scene = play(template, tmp_path)
    statuses = re.findall(r'responses_total{route="([^"]*)",status="(\d+)"}', scene["metrics"])
    refused = [(route, status) for route, status in statuses if status != "200"]
    assert {route for route, _ in refused} <= {"/health"}, scene["log"]
    for name, run in scene["runs"].items():
        assert (run["code"], run["out"].strip()) == (0, LAST_WORDS), (name, run["err"])
        turns = itertools.pairwise(run["prompts"])
        for (earlier, later), (*_, result) in zip(turns, AGENTS[name]["calls"], strict=True):
            assert later["text"].count(result) > earlier["text"].count(result), later["text"][-999:]
            shared = math.ceil(0.9 * len(earlier["ids"]))
            assert later["ids"][:shared] == earlier["ids"][:shared], name
