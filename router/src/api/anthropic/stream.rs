//! A message's events.

use serde::Serialize;
use utoipa::ToSchema;

use super::Anthropic;
use super::response::{MessageStop, MessageUsage, MessagesResponse, OutputBlock};
use crate::api::blocks::{Block, BlockKind, Blocks, Change};
use crate::api::sse::{Encoder, Events};
use crate::{Generation, Step};

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum MessageEvent<'a> {
    MessageStart {
        message: MessagesResponse<'a>,
    },
    ContentBlockStart {
        index: usize,
        content_block: OutputBlock<'a>,
    },
    ContentBlockDelta {
        index: usize,
        delta: BlockDelta<'a>,
    },
    ContentBlockStop {
        index: usize,
    },
    MessageDelta {
        delta: MessageStop<'a>,
        usage: MessageUsage,
    },
    MessageStop,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type")]
pub(super) enum BlockDelta<'a> {
    #[serde(rename = "text_delta")]
    Text { text: &'a str },
    #[serde(rename = "thinking_delta")]
    Thinking { thinking: &'a str },
    #[serde(rename = "input_json_delta")]
    Input { partial_json: &'a str },
}

impl<'a> MessageEvent<'a> {
    fn of(index: usize, block: &'a Block, change: Change<'a>) -> Self {
        let delta = match (change, &block.kind) {
            (Change::Open, _) => {
                return Self::ContentBlockStart {
                    index,
                    content_block: block.into(),
                };
            }
            (Change::Close, _) => return Self::ContentBlockStop { index },
            (Change::Grow(text), BlockKind::Text) => BlockDelta::Text { text },
            (Change::Grow(thinking), BlockKind::Reasoning) => BlockDelta::Thinking { thinking },
            (Change::Grow(partial_json), BlockKind::Call { .. }) => {
                BlockDelta::Input { partial_json }
            }
        };
        Self::ContentBlockDelta { index, delta }
    }

    /// Anthropic's client drops an event that has no name.
    fn write(&self, events: &mut Events) {
        let name = match self {
            Self::MessageStart { .. } => "message_start",
            Self::ContentBlockStart { .. } => "content_block_start",
            Self::ContentBlockDelta { .. } => "content_block_delta",
            Self::ContentBlockStop { .. } => "content_block_stop",
            Self::MessageDelta { .. } => "message_delta",
            Self::MessageStop => "message_stop",
        };
        events.named(name, self);
    }
}

pub(super) struct MessageEvents {
    /// Until `message_start`, which waits for the first step to know the cached tokens.
    id: Option<String>,
    model: String,
    blocks: Blocks,
}

impl MessageEvents {
    pub(super) fn new(id: String, model: String) -> Self {
        Self {
            id: Some(id),
            model,
            blocks: Blocks::default(),
        }
    }
}

impl Encoder for MessageEvents {
    type Api = Anthropic;

    fn step(&mut self, step: Step, generation: &Generation, events: &mut Events) {
        if let Some(id) = self.id.take() {
            let message = MessagesResponse::new(&id, &self.model, None, generation.prompt_usage());
            MessageEvent::MessageStart { message }.write(events);
        }
        self.blocks.add(step, |index, block, change| {
            MessageEvent::of(index, block, change).write(events);
        });
    }

    fn end(&mut self, generation: &Generation, events: &mut Events) {
        if let Some((index, _)) = self.blocks.last() {
            MessageEvent::ContentBlockStop { index }.write(events);
        }
        let (delta, usage) = ((&self.blocks.end).into(), generation.usage().into());
        MessageEvent::MessageDelta { delta, usage }.write(events);
        MessageEvent::MessageStop.write(events);
    }
}
