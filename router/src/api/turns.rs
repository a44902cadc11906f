//! Chat messages, put together from the blocks of Anthropic's API or the Responses API's items.

use serde::Deserialize;
use tgi_trtllm_chat::{Content, Message};
use utoipa::ToSchema;

use crate::Error;

/// The types of the parts that hold text.
pub(super) const TEXT_PARTS: [&str; 5] = [
    "text",
    "input_text",
    "output_text",
    "reasoning_text",
    "refusal",
];

#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "expected a string, or a list of parts that each have a `type`"
)]
pub(super) enum TextOrParts {
    Text(String),
    Parts(Vec<TextPart>),
}

#[derive(Deserialize, ToSchema)]
pub(super) struct TextPart {
    /// Images, audio and files are refused.
    #[serde(rename = "type")]
    kind: String,
    text: Option<String>,
    refusal: Option<String>,
}

impl TextOrParts {
    /// `field` names this value in errors.
    pub(super) fn join(self, separator: &str, field: impl Fn() -> String) -> Result<String, Error> {
        let text = |part: TextPart| match (part.kind.as_str(), part.text.or(part.refusal)) {
            (kind, text) if TEXT_PARTS.contains(&kind) => {
                text.ok_or_else(|| Error::invalid(field(), "has a text part with no `text`"))
            }
            (kind, _) => Err(only_text(field(), kind)),
        };
        match self {
            Self::Text(text) => Ok(text),
            Self::Parts(parts) => {
                let texts: Result<Vec<_>, _> = parts.into_iter().map(text).collect();
                Ok(texts?.join(separator))
            }
        }
    }
}

pub(super) fn only_text(field: String, kind: &str) -> Error {
    let problem = format!("holds `{kind:.40}`, but this server takes only text and function calls");
    Error::invalid(field, problem)
}

#[derive(Default)]
pub(super) struct Turns(pub(super) Vec<Message>);

impl Turns {
    /// The last message if it has this role, and otherwise a new one.
    pub(super) fn of(&mut self, role: &str) -> &mut Message {
        if self.0.last().is_none_or(|last| last.role != role) {
            self.0.push(Message {
                role: role.into(),
                ..Message::default()
            });
        }
        let last = self.0.len() - 1;
        &mut self.0[last]
    }

    /// Adds text to the role's turn, after `separator` if it already has some.
    pub(super) fn say(&mut self, role: &str, separator: &str, text: String) {
        match &mut self.of(role).content {
            Some(Content::Text(earlier)) => earlier.extend([separator, &text]),
            content => *content = Some(Content::Text(text)),
        }
    }

    pub(super) fn reason(&mut self, text: &str) {
        if !text.is_empty() {
            self.of("assistant")
                .reasoning
                .get_or_insert_default()
                .push_str(text);
        }
    }

    pub(super) fn result(&mut self, tool_call_id: Option<String>, text: String) {
        self.0.push(Message {
            tool_call_id,
            ..Message::new("tool", text)
        });
    }
}
