"""Random chat requests that the APIs allow, in which each text can be found again."""

import json
import re
from dataclasses import dataclass, field

PARAMETERS = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "description": "Where."},
        "count": {"type": ["integer", "null"], "minimum": 0, "default": None},
        "mode": {"anyOf": [{"type": "string", "enum": ["a", "b"]}, {"type": "number"}]},
        "edits": {
            "type": "array",
            "items": {"type": "object", "properties": {"old": {"type": "string"}}},
        },
    },
    "required": ["path"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A.", "parameters": PARAMETERS}}
    for name in ("qread", "qwrite")
]
_PADDING = ["{}", "{}", " {}\n", '{} <é> & "it\'s"\n\n🐳']
_OTHER_ARGUMENTS = [{}, {"count": 3, "mode": 0.5}, {"count": None, "edits": [{"old": 'é"\n'}]}]
_EFFORTS = ["minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass
class Chat:
    messages: list = field(default_factory=list)
    options: dict = field(default_factory=dict)
    series: dict = field(default_factory=lambda: {"turn": [], "call": [], "beside": []})
    """The words to find. A template chooses where calls and the text beside them go in a turn."""

    @property
    def body(self):
        return {"messages": self.messages, "continue_final_message": False, **self.options}

    def is_in(self, prompt):
        return all(re.search(".*?".join(words), prompt, re.S) for words in self.series.values())

    def word(self, series):
        self.series[series].append(f"{series}{len(self.series[series])}q")
        return self.series[series][-1]


def random_chat(random):
    chat = Chat()
    has_tools = random.random() < 0.6
    if has_tools:
        chat.options["tools"] = TOOLS
    if random.random() < 0.3:
        chat.options["reasoning_effort"] = random.choice(_EFFORTS)
    roles = ["system", "developer", "user", "user", "assistant"] + ["calls"] * 2 * has_tools
    if random.random() < 0.6:
        usual = ["system", "user", "calls" if has_tools else "assistant", "assistant", "user"]
        plan = usual[random.randrange(2) : random.randint(2, 5)]
    else:
        plan = []
    for role in plan + random.choices(roles, k=random.randint(not plan, 4)):
        if role == "calls":
            _add_calls(chat, random)
        else:
            chat.messages.append(_message(chat, random, role))
    return chat


def _message(chat, random, role, series="turn"):
    def text(paddings=_PADDING):
        return random.choice(paddings).format(chat.word(series))

    form = random.random()
    if form < 0.1 and role in ("assistant", "tool"):
        content = ""
    elif form > 0.8:
        # Gemma 4 takes only a string as its first system message, so later ones get strings too.
        # Given parts, it would trim each of them.
        paddings = ["{}"] if role in ("system", "developer") else _PADDING
        content = [{"type": "text", "text": text(paddings)} for _ in range(random.randint(1, 2))]
    else:
        content = text()
    thinks = role == "assistant" and random.random() < 0.4
    return {"role": role, "content": content} | ({"reasoning_content": "Hm."} if thinks else {})


def _add_calls(chat, random):
    message = {"role": "assistant"}
    if random.random() < 0.5:
        message = _message(chat, random, "assistant", "beside")
    message["tool_calls"] = []
    chat.messages.append(message)
    for number in range(random.choice([1, 1, 2])):
        arguments = json.dumps({"path": chat.word("call"), **random.choice(_OTHER_ARGUMENTS)})
        if random.random() < 0.15:  # As a token limit leaves it.
            arguments = arguments[: random.randrange(arguments.index("q") + 1, len(arguments))]
        id = f"{len(chat.messages):08}{number}"
        function = {"name": random.choice(["qread", "qwrite"]), "arguments": arguments}
        message["tool_calls"].append({"id": id, "type": "function", "function": function})
        chat.messages.append(_message(chat, random, "tool") | {"tool_call_id": id})
