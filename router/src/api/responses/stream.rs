//! A response's events.

use serde::Serialize;
use utoipa::ToSchema;

use super::response::{
    Head, OutputItem, OutputPart, ResponseError, ResponseObject, ResponseStatus,
};
use crate::api::blocks::{Block, BlockKind, Blocks, Change};
use crate::api::openai::OpenAi;
use crate::api::sse::{Encoder, Events};
use crate::{Error, Generation, Step};

#[derive(Serialize, ToSchema)]
pub(super) struct ResponseEvent<'a> {
    r#type: &'static str,
    sequence_number: u64,
    #[serde(flatten)]
    body: EventBody<'a>,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum EventBody<'a> {
    Response {
        response: ResponseObject<'a>,
    },
    Item {
        output_index: usize,
        item: OutputItem<'a>,
    },
    InItem {
        item_id: &'a str,
        output_index: usize,
        #[serde(skip_serializing_if = "Option::is_none")]
        content_index: Option<usize>,
        #[serde(skip_serializing_if = "Option::is_none")]
        logprobs: Option<Vec<String>>,
        #[serde(flatten)]
        piece: ItemPiece<'a>,
    },
    /// OpenAI's clients raise only on an `error` at the top of an event.
    Failed {
        response: ResponseObject<'a>,
        error: ResponseError,
    },
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum ItemPiece<'a> {
    Part { part: OutputPart<'a> },
    Delta { delta: &'a str },
    Text { text: &'a str },
    Arguments { name: &'a str, arguments: &'a str },
}

/// Counts the events that were written.
#[derive(Default)]
struct Sequence(u64);

impl Sequence {
    fn write(&mut self, name: &'static str, body: EventBody<'_>, events: &mut Events) {
        events.named(
            name,
            &ResponseEvent {
                r#type: name,
                sequence_number: self.0,
                body,
            },
        );
        self.0 += 1;
    }

    /// `status` is the item's, if the change closes it.
    fn change(
        &mut self,
        head: &Head,
        (output_index, block, change): (usize, &Block, Change<'_>),
        status: ResponseStatus,
        events: &mut Events,
    ) {
        let (item_id, text) = (&head.item_id(output_index, block), block.text.as_str());
        let item = |status| EventBody::Item {
            output_index,
            item: head.item(output_index, block, status),
        };
        let in_item = |piece| EventBody::InItem {
            item_id,
            output_index,
            content_index: (!matches!(block.kind, BlockKind::Call { .. })).then_some(0),
            logprobs: (block.kind == BlockKind::Text && !matches!(piece, ItemPiece::Part { .. }))
                .then(Vec::new),
            piece,
        };
        let (grown, done, whole) = match &block.kind {
            BlockKind::Text => (
                "response.output_text.delta",
                "response.output_text.done",
                ItemPiece::Text { text },
            ),
            BlockKind::Reasoning => (
                "response.reasoning_text.delta",
                "response.reasoning_text.done",
                ItemPiece::Text { text },
            ),
            BlockKind::Call { name, .. } => (
                "response.function_call_arguments.delta",
                "response.function_call_arguments.done",
                ItemPiece::Arguments {
                    name,
                    arguments: text,
                },
            ),
        };
        let part = || OutputPart::of(block).map(|part| in_item(ItemPiece::Part { part }));
        let mut write = |name, body| self.write(name, body, events);
        match change {
            Change::Open => {
                write(
                    "response.output_item.added",
                    item(ResponseStatus::InProgress),
                );
                if let Some(part) = part() {
                    write("response.content_part.added", part);
                }
            }
            Change::Grow(delta) => write(grown, in_item(ItemPiece::Delta { delta })),
            Change::Close => {
                write(done, in_item(whole));
                if let Some(part) = part() {
                    write("response.content_part.done", part);
                }
                write("response.output_item.done", item(status));
            }
        }
    }
}

pub(super) struct ResponseEvents {
    head: Head,
    blocks: Blocks,
    sequence: Sequence,
}

impl ResponseEvents {
    pub(super) fn new(head: Head) -> Self {
        Self {
            head,
            blocks: Blocks::default(),
            sequence: Sequence::default(),
        }
    }
}

impl Encoder for ResponseEvents {
    type Api = OpenAi;

    fn begin(&mut self, _: &Generation, events: &mut Events) {
        for name in ["response.created", "response.in_progress"] {
            let response = self.head.started();
            self.sequence
                .write(name, EventBody::Response { response }, events);
        }
    }

    fn step(&mut self, step: Step, _: &Generation, events: &mut Events) {
        let Self {
            head,
            blocks,
            sequence,
        } = self;
        blocks.add(step, |index, block, change| {
            sequence.change(
                head,
                (index, block, change),
                ResponseStatus::Completed,
                events,
            );
        });
    }

    fn end(&mut self, generation: &Generation, events: &mut Events) {
        let Self {
            head,
            blocks,
            sequence,
        } = self;
        let response = head.ended(blocks, generation.usage());
        if let Some((index, block)) = blocks.last() {
            sequence.change(head, (index, block, Change::Close), response.status, events);
        }
        let name = match response.status {
            ResponseStatus::Incomplete => "response.incomplete",
            _ => "response.completed",
        };
        sequence.write(name, EventBody::Response { response }, events);
    }

    fn fail(&mut self, error: &Error, _: &Generation, events: &mut Events) {
        let body = EventBody::Failed {
            response: self.head.failed(error),
            error: error.into(),
        };
        self.sequence.write("response.failed", body, events);
    }
}
