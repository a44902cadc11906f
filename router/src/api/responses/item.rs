//! The items of a conversation, whether sent, answered or stored, and the messages that they make.

use tgi_trtllm_chat::{Content, Message, Part, ToolCall};

use super::tools::Function;
use super::toolset::Toolset;
use crate::api::blocks::{Block, BlockKind};
use crate::api::turns::Turns;

#[derive(Clone)]
pub(super) enum Item {
    Message {
        role: String,
        content: Content,
    },
    Reasoning(String),
    Call {
        id: Option<String>,
        name: String,
        arguments: Option<String>,
    },
    Output {
        call_id: Option<String>,
        content: Content,
    },
    /// Tools that the client has added along the way.
    Tools {
        functions: Vec<Function>,
        /// The id of the call that found them.
        search: Option<String>,
    },
}

impl From<&Block> for Item {
    fn from(Block { kind, text }: &Block) -> Self {
        let text = text.clone();
        match kind {
            BlockKind::Text => Self::Message {
                role: "assistant".into(),
                content: text.into(),
            },
            BlockKind::Reasoning => Self::Reasoning(text),
            BlockKind::Call { id, name } => Self::Call {
                id: Some(id.clone()),
                name: name.clone(),
                arguments: Some(text),
            },
        }
    }
}

impl Item {
    /// The memory that it takes.
    pub(super) fn bytes(&self) -> usize {
        let optional = |text: &Option<String>| text.as_ref().map_or(0, String::capacity);
        let part = |part: &Part| match part {
            Part::Text(text) => size_of::<Part>() + text.capacity(),
            Part::Image(url) => size_of::<Part>() + url.len(),
        };
        let said = |content: &Content| match content {
            Content::Text(text) => text.capacity(),
            Content::Parts(parts) => parts.iter().map(part).sum(),
        };
        let held = match self {
            Self::Message { role, content } => role.capacity() + said(content),
            Self::Reasoning(text) => text.capacity(),
            Self::Call {
                id,
                name,
                arguments,
            } => optional(id) + name.capacity() + optional(arguments),
            Self::Output { call_id, content } => optional(call_id) + said(content),
            Self::Tools { functions, search } => {
                optional(search) + functions.iter().map(Function::bytes).sum::<usize>()
            }
        };
        size_of::<Self>() + held
    }
}

/// The conversation's messages. The tools that its items add go to `tools`.
pub(super) fn to_messages(
    instructions: Option<&str>,
    items: impl Iterator<Item = Item>,
    tools: &mut Toolset,
) -> Vec<Message> {
    let mut turns = Turns::default();
    let instructions = instructions.filter(|text| !text.is_empty());
    turns
        .0
        .extend(instructions.map(|text| Message::new("system", text)));
    for item in items {
        let after_system = matches!(&turns.0[..], [only] if only.role == "system");
        match item {
            Item::Message { role, content } => match role.as_str() {
                // Many templates take one system message and no more.
                "system" | "developer" if after_system => turns.say("system", "\n\n", content),
                // Its reasoning, text and calls are separate items, but one turn.
                "assistant" => turns.say("assistant", "\n", content),
                _ => turns.0.push(Message::new(role, content)),
            },
            Item::Reasoning(text) => turns.reason(&text),
            Item::Call {
                id,
                name,
                arguments,
            } => {
                let arguments = arguments.into();
                turns.of("assistant").tool_calls.push(ToolCall {
                    id,
                    name,
                    arguments,
                });
            }
            Item::Output { call_id, content } => turns.result(call_id, content),
            Item::Tools { functions, search } => tools.add(functions, search),
        }
    }
    turns.0
}
