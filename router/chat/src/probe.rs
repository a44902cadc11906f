//! Finds a template's [`Profile`] at start-up, by rendering small conversations with it.

use serde_json::{Map, Value, json};

use crate::history;
use crate::jinja::Jinja;
use crate::output::format::{
    Body, CallFormat, FUNCTIONS, GRANITE_CALLS, HERMES, JSON_CALL_TAGS, MISTRAL_CALLS, SYNTAXES,
    Syntax, Tags,
};
use crate::output::reasoning::{REASONING, Reasoning};
use crate::profile::{CallShape, ContentShape, NoContent, Profile, ROLES};
use crate::{Content, Message, Part, Tool, ToolCall};

/// Text that no template holds, to look for in its output.
const NEEDLE: &str = "qzneedle";
const TOOL: &str = "qztool";
const ARGUMENT: &str = "qzargument";

impl Profile {
    pub(crate) fn of(jinja: &Jinja, source: &str, special_tokens: &Map<String, Value>) -> Self {
        let profile = Self {
            knows_developer: source.contains("'developer'") || source.contains("\"developer\""),
            prints_system: false,
            prints_tools: false,
            prints_results: false,
            calls: None,
            one_call_a_turn: false,
            format: CallFormat::Generic,
            reasoning: None,
            content: [ContentShape::Either; 4],
            prints_images: [false; 4],
        };
        let mut probe = Probe {
            jinja,
            special_tokens,
            profile,
        };
        probe.content_of("user");
        probe.content_of("assistant");
        probe.profile.prints_system = probe.content_of("system");
        probe.tools();
        probe.profile.reasoning = probe.reasoning(source);
        probe.profile
    }
}

struct Probe<'a> {
    jinja: &'a Jinja,
    special_tokens: &'a Map<String, Value>,
    /// What is known so far; it shapes the next probe's messages.
    profile: Profile,
}

impl Probe<'_> {
    fn tools(&mut self) {
        let listing = self
            .render(&[Message::new("user", "Hi")], true)
            .unwrap_or_default();
        self.profile.prints_tools = listing.contains(TOOL);
        // Calls are probed with a result after them, and what that needs is not known yet.
        self.profile.content[3] = ContentShape::Text;
        let with_call = self.calls().unwrap_or_default();
        self.profile.format = recognise(&listing, &with_call);
        // A template with no notion of tools may print any role, but its model never saw this one.
        let knows_tools = self.profile.prints_tools || self.profile.calls.is_some();
        self.profile.prints_results = knows_tools && self.content_of("tool");
        let with_two = self.render(&tool_turn(2), true).unwrap_or_default();
        self.profile.one_call_a_turn =
            self.profile.calls.is_some() && with_two.matches(ARGUMENT).count() < 2;
    }

    fn reasoning(&self, source: &str) -> Option<Reasoning> {
        let prompt = self.render(&[Message::new("user", "Hi")], false);
        let prompt = prompt.unwrap_or_default();
        // The marker that ends a channel ends other messages too, and in other templates.
        let closes = |tags: &Reasoning| tags.channels.is_none() && source.contains(tags.close);
        let opens = |tags: &Reasoning| source.contains(tags.open) || prompt.ends_with(tags.open);
        REASONING
            .into_iter()
            .find(|tags| opens(tags) || closes(tags))
    }

    /// Finds the shape in which the template prints a call, and returns that prompt.
    fn calls(&mut self) -> Option<String> {
        for arguments_as_text in [false, true] {
            for no_content in [NoContent::Absent, NoContent::Empty, NoContent::Null] {
                self.profile.calls = Some(CallShape {
                    arguments_as_text,
                    no_content,
                });
                let prompt = self.render(&tool_turn(1), true);
                if prompt.as_ref().is_some_and(|text| text.contains(ARGUMENT)) {
                    return prompt;
                }
            }
        }
        self.profile.calls = None;
        None
    }

    /// Finds the shape of content that the template prints for `role`; false if it prints none.
    fn content_of(&mut self, role: &str) -> bool {
        let Some(position) = ROLES.iter().position(|known| *known == role) else {
            return false;
        };
        self.profile.content[position] = ContentShape::Either;
        let printed = |content| {
            let probed = Message {
                role: role.into(),
                content: Some(content),
                ..Message::default()
            };
            let hi = || Message::new("user", "Hi");
            let messages = match role {
                "system" => vec![probed, hi()],
                "user" => vec![probed],
                "assistant" => vec![hi(), probed, hi()],
                _ => {
                    let mut turn = tool_turn(1);
                    turn[2].content = probed.content;
                    turn
                }
            };
            let prompt = self.render(&messages, role == "tool");
            prompt.or_else(|| self.render(&messages, true))
        };
        let prints = |content| {
            let prompt = printed(content).unwrap_or_default();
            // A template that expects a string prints a list as Python or JSON would.
            let dumped = [
                format!("'text': '{NEEDLE}"),
                format!("\"text\": \"{NEEDLE}"),
            ];
            prompt.contains(NEEDLE) && !dumped.iter().any(|dump| prompt.contains(dump))
        };
        let text = prints(Content::Text(NEEDLE.into()));
        let needle = || Part::Text(NEEDLE.into());
        let parts = prints(Content::Parts(vec![needle()]));
        // An image's placeholder is a special token, and those begin with a bracket.
        let brackets_with = |part| {
            let prompt = printed(Content::Parts(vec![needle(), part]));
            prompt.map(|prompt| prompt.matches(['<', '[']).count())
        };
        let (image, nothing) = (Part::Image("".into()), Part::Text(String::new()));
        self.profile.prints_images[position] =
            parts && brackets_with(image) > brackets_with(nothing);
        self.profile.content[position] = match (text, parts) {
            (true, true) => ContentShape::Either,
            (false, true) => ContentShape::Parts,
            _ => ContentShape::Text,
        };
        text || parts
    }

    fn render(&self, messages: &[Message], with_tools: bool) -> Option<String> {
        let tool = Tool {
            name: TOOL.into(),
            description: Some("A tool.".into()),
            parameters: Some(json!({
                "type": "object",
                "properties": { "key": { "type": "string", "description": "A key." } },
                "required": ["key"],
            })),
            ..Tool::default()
        };
        let mut variables = self.special_tokens.clone();
        variables.extend([
            ("messages".into(), history::to_json(messages, &self.profile)),
            ("documents".into(), Value::Null),
            ("add_generation_prompt".into(), true.into()),
        ]);
        let tools = with_tools.then_some(tool);
        self.jinja.render(&variables, tools.as_slice()).ok()
    }
}

/// A question, a message with this many calls, and their results.
fn tool_turn(calls: usize) -> Vec<Message> {
    let ids = || (0..calls).map(|position| Some(format!("{position:09}")));
    let call = |id| ToolCall {
        id,
        name: TOOL.into(),
        arguments: json!({ "key": ARGUMENT }),
    };
    let result = |tool_call_id| Message {
        tool_call_id,
        name: Some(TOOL.into()),
        ..Message::new("tool", "Done")
    };
    let calling = Message {
        role: "assistant".into(),
        tool_calls: ids().map(call).collect(),
        ..Message::default()
    };
    let asking = Message::new("user", "Hi");
    [asking, calling]
        .into_iter()
        .chain(ids().map(result))
        .collect()
}

/// Reads the format from a printed call, or else from the example in the tools' instructions.
fn recognise(listing: &str, with_call: &str) -> CallFormat {
    let squeezed = |text: &str| text.split_whitespace().collect::<String>();
    let (listing, with_call) = (squeezed(listing), squeezed(with_call));
    let shows = |text: &str| with_call.contains(text) || listing.contains(text);
    let opens_json = |tags: &Tags| {
        ["{\"", "[{\""]
            .iter()
            .any(|json| shows(&(tags.open.to_owned() + json)))
    };
    let starts_call = |syntax: &&Syntax| {
        let mut starts = syntax.around.iter().flat_map(|tags| {
            (syntax.before_name.iter()).map(|prefix| squeezed(&[tags.open, prefix].concat()))
        });
        match &syntax.body {
            Body::Xml(tags) if syntax.before_name == [""] => shows(tags.key.open),
            Body::Xml(_) => starts.any(|start| shows(&start)),
            Body::Keywords => starts.any(|start| {
                shows(&format!("{start}{TOOL}(")) || shows(&format!("{start}[{TOOL}("))
            }),
            Body::Object(_) => starts.any(|start| start != HERMES.open && shows(&start)),
        }
    };
    if shows(MISTRAL_CALLS) {
        CallFormat::Mistral
    } else if shows(&format!("to={FUNCTIONS}{TOOL}<|channel|>")) {
        CallFormat::Harmony
    } else if let Some(syntax) = SYNTAXES.iter().find(starts_call) {
        CallFormat::Marked(syntax)
    } else if let Some(tags) = JSON_CALL_TAGS.into_iter().find(opens_json) {
        CallFormat::TaggedJson(tags)
    } else if with_call.contains(&format!(r#""name":"{TOOL}","parameters":{{"key""#)) {
        CallFormat::Llama3
    } else if shows(&squeezed(&format!(
        "{GRANITE_CALLS} followed by a JSON list"
    ))) {
        CallFormat::Granite3
    } else {
        CallFormat::Generic
    }
}
