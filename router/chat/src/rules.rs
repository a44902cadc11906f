//! Which conversations a template prints in full, found by rendering small ones at start-up.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use crate::jinja::Jinja;
use crate::profile::Profile;
use crate::{Content, Message, Part, Tool, ToolCall, history};

const TOOL: &str = "qztool";

/// What a message is, as far as a template's rules of order go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Turn {
    System,
    Developer,
    User,
    Assistant,
    /// An assistant's message with tool calls.
    Calls,
    Result,
    /// A role of the template's own.
    Other,
}

/// What a message comes after.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum After {
    Start,
    /// Nothing but system messages.
    Preamble,
    Turn(Turn),
}

impl Turn {
    pub(crate) fn of(message: &Message) -> Self {
        match message.role.as_str() {
            "system" => Self::System,
            "developer" => Self::Developer,
            "user" => Self::User,
            "assistant" if message.tool_calls.is_empty() => Self::Assistant,
            "assistant" => Self::Calls,
            "tool" => Self::Result,
            _ => Self::Other,
        }
    }
}

impl After {
    pub(crate) fn then(self, turn: Turn) -> Self {
        match (self, turn) {
            (Self::Start | Self::Preamble, Turn::System | Turn::Developer) => Self::Preamble,
            (_, Turn::Developer) => Self::Turn(Turn::System),
            _ => Self::Turn(turn),
        }
    }
}

/// What a template refuses, drops or moves. By default, nothing.
#[derive(Debug, Default)]
pub(crate) struct Rules {
    forbidden: HashSet<(After, Turn)>,
    /// Of these messages it prints only the first part.
    pub(crate) drops_later_parts: Vec<Turn>,
    pub(crate) needs_a_user: bool,
    pub(crate) needs_assistant_text: bool,
    pub(crate) needs_object_arguments: bool,
    pub(crate) drops_text_beside_calls: bool,
    /// It does so only once the assistant has given an answer after them.
    pub(crate) drops_text_beside_answered_calls: bool,
    pub(crate) refuses_reasoning_beside_text_and_calls: bool,
}

impl Rules {
    pub(crate) fn of(trial: &Trial<'_>) -> Self {
        let fails_with = |shape: &str, turn: Turn, change: fn(&mut Message)| {
            let mut messages = conversation(shape);
            let changed = messages.iter_mut().filter(|each| Turn::of(each) == turn);
            changed.for_each(change);
            !trial.prints_all(&history::adapt(messages, trial.profile))
        };
        let fails = |shape: &str| fails_with(shape, Turn::Other, |_| {});
        // Nothing can be learnt of a template that needs more than messages.
        if fails("uau") {
            return Self::default();
        }

        let mut forbidden = HashSet::new();
        for (after, before) in [
            (After::Start, ""),
            (After::Preamble, "s"),
            (After::Turn(Turn::User), "u"),
            (After::Turn(Turn::System), "us"),
            (After::Turn(Turn::Assistant), "ua"),
            (After::Turn(Turn::Calls), "uc"),
            (After::Turn(Turn::Result), "uct"),
        ] {
            // A template that counts turns may take a message, and then refuse what must follow.
            let late = matches!(after, After::Turn(_));
            for (turn, endings) in [
                (Turn::System, &["su", "sau"][..1 + usize::from(late)]),
                (Turn::Developer, &["du", "dau"][..1 + usize::from(late)]),
                (Turn::User, &["uau"]),
                (Turn::Assistant, &["au"]),
                (Turn::Calls, &["ctau"]),
                (Turn::Result, &["tau"]),
            ] {
                if endings.iter().any(|end| fails(&[before, end].concat())) {
                    forbidden.insert((after, turn));
                }
            }
        }
        let with_text = |calls: &mut Message| calls.append("Hi");
        let in_two = |message: &mut Message| {
            message.content = Some(Content::Parts(vec![Part::Text("Hi".into()); 2]));
        };
        let turns = [
            (Turn::System, "su"),
            (Turn::User, "u"),
            (Turn::Assistant, "uau"),
            (Turn::Result, "uct"),
        ];
        let drops_parts = |(turn, shape)| fails_with(shape, turn, in_two).then_some(turn);
        Self {
            forbidden,
            drops_later_parts: turns.into_iter().filter_map(drops_parts).collect(),
            needs_a_user: fails("s") || fails("a"),
            needs_assistant_text: fails_with("uau", Turn::Assistant, |each| each.content = None),
            needs_object_arguments: !prints_text_arguments(trial),
            drops_text_beside_calls: fails_with("uctct", Turn::Calls, with_text),
            drops_text_beside_answered_calls: fails_with("uctau", Turn::Calls, with_text),
            refuses_reasoning_beside_text_and_calls: fails_with("uct", Turn::Calls, |calls| {
                calls.append("Hi");
                calls.reasoning = Some("Hm".into());
            }),
        }
    }

    pub(crate) fn allows(&self, after: After, turn: Turn) -> bool {
        self.forbidden.is_empty() || !self.forbidden.contains(&(after, turn))
    }
}

fn prints_text_arguments(trial: &Trial<'_>) -> bool {
    const UNFINISHED: &str = "qzunfinished";
    let mut messages = conversation("uct");
    messages[1].tool_calls[0].arguments = UNFINISHED.into();
    let prompt = trial.render(&history::adapt(messages, trial.profile), None);
    prompt.is_some_and(|text| text.contains(UNFINISHED))
}

/// A message for each letter: `s`ystem, `d`eveloper, `u`ser, `a`ssistant, `c`alls or `t`ool.
fn conversation(shape: &str) -> Vec<Message> {
    let id = |position: usize| Some(format!("{position:09}"));
    let message = |(position, letter)| match letter {
        's' => Message::new("system", "Hi"),
        'd' => Message::new("developer", "Hi"),
        'u' => Message::new("user", "Hi"),
        'a' => Message::new("assistant", "Hi"),
        't' => Message {
            tool_call_id: id(position),
            ..Message::new("tool", "Hi")
        },
        _ => {
            let after = shape[position + 1..].chars();
            let results = after.take_while(|letter| *letter == 't').count();
            let call = |number| ToolCall {
                id: id(position + number),
                name: TOOL.into(),
                arguments: json!({}),
            };
            Message {
                role: "assistant".into(),
                tool_calls: (1..=results.max(1)).map(call).collect(),
                ..Message::default()
            }
        }
    };
    shape.char_indices().map(message).collect()
}

/// Renders with a template to see what it does.
pub(crate) struct Trial<'a> {
    pub(crate) jinja: &'a Jinja,
    pub(crate) profile: &'a Profile,
    pub(crate) special_tokens: &'a Map<String, Value>,
    pub(crate) with_tools: bool,
}

impl Trial<'_> {
    pub(crate) fn render(
        &self,
        messages: &[Message],
        variable: Option<(&str, Value)>,
    ) -> Option<String> {
        let mut variables = self.special_tokens.clone();
        variables.extend(variable.map(|(name, value)| (name.into(), value)));
        variables.extend([
            ("messages".into(), history::to_json(messages, self.profile)),
            ("documents".into(), Value::Null),
            ("add_generation_prompt".into(), true.into()),
        ]);
        let tool = (self.with_tools && self.profile.prints_tools).then(|| Tool {
            name: TOOL.into(),
            description: Some("A tool.".into()),
            parameters: Some(json!({ "type": "object", "properties": {} })),
            ..Tool::default()
        });
        self.jinja.render(&variables, tool.as_slice()).ok()
    }

    /// Whether messages of this shape are all printed, in order. Markers stand for the texts, which
    /// may be long, and which a template may trim or escape.
    pub(crate) fn prints_all(&self, messages: &[Message]) -> bool {
        // A template chooses where calls, and the text beside them, go within a turn.
        let (mut turns, mut calls, mut beside) =
            (Markers::new('t'), Markers::new('c'), Markers::new('b'));
        let outline = |message: &Message| {
            let markers = match message.tool_calls.is_empty() {
                true => &mut turns,
                false => &mut beside,
            };
            let mut mark = |text: &str| match text.is_empty() {
                true => String::new(),
                false => markers.add(),
            };
            let content = message.content.as_ref().map(|content| match content {
                Content::Text(text) => Content::Text(mark(text)),
                Content::Parts(parts) => {
                    // An image is printed as text at worst.
                    let texts = parts.iter().map(|part| part.text().unwrap_or("image"));
                    Content::Parts(texts.map(mark).map(Part::Text).collect())
                }
            });
            let call = |call: &ToolCall| ToolCall {
                id: call.id.clone(),
                name: TOOL.into(),
                arguments: json!({ "key": calls.add() }),
            };
            Message {
                role: message.role.clone(),
                content,
                name: message.name.clone(),
                reasoning: message.reasoning.as_ref().map(|_| "Hm".into()),
                tool_calls: message.tool_calls.iter().map(call).collect(),
                tool_call_id: message.tool_call_id.clone(),
            }
        };
        let outline: Vec<_> = messages.iter().map(outline).collect();
        let prompt = self.render(&outline, None);
        prompt.is_some_and(|text| [turns, calls, beside].iter().all(|each| each.are_in(&text)))
    }
}

/// A series of words that no template holds.
struct Markers {
    series: char,
    count: usize,
}

impl Markers {
    fn new(series: char) -> Self {
        Self { series, count: 0 }
    }

    fn word(&self, number: usize) -> String {
        format!("qz{}{number}q", self.series)
    }

    fn add(&mut self) -> String {
        self.count += 1;
        self.word(self.count)
    }

    fn are_in(&self, text: &str) -> bool {
        let next = |from: usize, number| Some(from + text[from..].find(&self.word(number))?);
        (1..=self.count).try_fold(0, next).is_some()
    }
}
