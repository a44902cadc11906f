//! Chat messages, put together from the blocks of Anthropic's API or the Responses API's items.

use serde::Deserialize;
use tgi_trtllm_chat::{Content, Message, Part};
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
    Parts(Vec<InputPart>),
}

#[derive(Deserialize, ToSchema)]
pub(super) struct InputPart {
    /// Audio and files are refused.
    #[serde(rename = "type")]
    kind: String,
    text: Option<String>,
    refusal: Option<String>,
    /// In an `agent_message`. Codex CLI sends plain text here to servers other than OpenAI's.
    encrypted_content: Option<String>,
    /// Of an `input_image`.
    image_url: Option<ImageUrl>,
}

/// A `data:` URL, or one of a host that `--allowed-media-domains` lists.
#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
pub(super) enum ImageUrl {
    Plain(String),
    Object { url: String },
}

impl ImageUrl {
    pub(super) fn into_part(url: Option<Self>, field: impl Fn() -> String) -> Result<Part, Error> {
        match url {
            Some(Self::Plain(url) | Self::Object { url }) => Ok(Part::Image(url.into())),
            None => {
                let problem = "has an image with no `image_url`; this server stores no files";
                Err(Error::invalid(field(), problem))
            }
        }
    }
}

impl TextOrParts {
    /// `field` names this value in errors.
    pub(super) fn into_content(self, field: impl Fn() -> String) -> Result<Content, Error> {
        let read = |part: InputPart| match part.kind.as_str() {
            kind if TEXT_PARTS.contains(&kind) || kind == "encrypted_content" => {
                let text = part.text.or(part.refusal).or(part.encrypted_content);
                let missing = || Error::invalid(field(), "has a text part with no `text`");
                text.map(Part::Text).ok_or_else(missing)
            }
            "input_image" | "image_url" => ImageUrl::into_part(part.image_url, &field),
            kind => Err(unknown_kind(field(), kind)),
        };
        match self {
            Self::Text(text) => Ok(text.into()),
            Self::Parts(parts) => {
                let parts: Result<_, _> = parts.into_iter().map(read).collect();
                Ok(Content::join([Content::Parts(parts?)], ""))
            }
        }
    }

    pub(super) fn into_reasoning(self, field: impl Fn() -> String) -> Result<String, Error> {
        match self.into_content(&field)? {
            Content::Text(text) => Ok(text),
            Content::Parts(_) => Err(Error::invalid(field(), "has an image in its reasoning")),
        }
    }
}

pub(super) fn unknown_kind(field: String, kind: &str) -> Error {
    let known = "text, images and function calls";
    Error::invalid(
        field,
        format!("holds `{kind:.40}`, but this server takes only {known}"),
    )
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

    /// Adds to the role's turn, after `separator` if it already ends with text.
    pub(super) fn say(&mut self, role: &str, separator: &str, more: impl Into<Content>) {
        match &mut self.of(role).content {
            Some(earlier) => earlier.push(separator, more.into()),
            content => *content = Some(more.into()),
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

    pub(super) fn result(&mut self, tool_call_id: Option<String>, content: impl Into<Content>) {
        self.0.push(Message {
            tool_call_id,
            ..Message::new("tool", content)
        });
    }
}
