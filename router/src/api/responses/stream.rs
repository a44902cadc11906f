//! A response's events.

use serde::Serialize;
use utoipa::ToSchema;

use super::custom_input::{self, InputReader};
use super::output::{Output, OutputItem, OutputPart, ResponseStatus};
use super::response::{Head, ResponseError, ResponseObject};
use super::store::Draft;
use super::tools::CallKind;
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
    Input { input: &'a str },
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
}

/// Writes the events of the item that is open.
#[derive(Default)]
struct OpenItem {
    id: String,
    index: usize,
    /// `None` for text and reasoning.
    call: Option<CallKind>,
    input: InputReader,
}

impl OpenItem {
    /// `status` is the item's, if the change closes it.
    fn change(
        &mut self,
        output: &Output,
        (index, block, change): (usize, &Block, Change<'_>),
        status: ResponseStatus,
        write: &mut impl FnMut(&'static str, EventBody<'_>),
    ) {
        let item = |status| EventBody::Item {
            output_index: index,
            item: output.item(index, block, status),
        };
        match change {
            Change::Open => {
                *self = Self::new(output, index, block);
                write(
                    "response.output_item.added",
                    item(ResponseStatus::InProgress),
                );
                if let Some(part) = OutputPart::of(block) {
                    write(
                        "response.content_part.added",
                        self.event(block, ItemPiece::Part { part }),
                    );
                }
            }
            Change::Grow(delta) => self.grow(block, delta, write),
            Change::Close => {
                self.close(output, block, write);
                if let Some(part) = OutputPart::of(block) {
                    write(
                        "response.content_part.done",
                        self.event(block, ItemPiece::Part { part }),
                    );
                }
                write("response.output_item.done", item(status));
            }
        }
    }

    fn new(output: &Output, index: usize, block: &Block) -> Self {
        let call = match &block.kind {
            BlockKind::Call { name, .. } => Some(output.callee(name).0),
            BlockKind::Text | BlockKind::Reasoning => None,
        };
        Self {
            id: output.item_id(index, block),
            index,
            call,
            input: InputReader::default(),
        }
    }

    fn grow(
        &mut self,
        block: &Block,
        delta: &str,
        write: &mut impl FnMut(&'static str, EventBody<'_>),
    ) {
        let name = match self.call {
            None if block.kind == BlockKind::Text => "response.output_text.delta",
            None => "response.reasoning_text.delta",
            Some(CallKind::Function) => "response.function_call_arguments.delta",
            Some(CallKind::Custom) => {
                let delta = self.input.read(&block.text);
                return self.grow_input(block, &delta, write);
            }
            Some(CallKind::ToolSearch) => return,
        };
        write(name, self.event(block, ItemPiece::Delta { delta }));
    }

    fn grow_input(
        &self,
        block: &Block,
        delta: &str,
        write: &mut impl FnMut(&'static str, EventBody<'_>),
    ) {
        if !delta.is_empty() {
            let event = self.event(block, ItemPiece::Delta { delta });
            write("response.custom_tool_call_input.delta", event);
        }
    }

    fn close(
        &mut self,
        output: &Output,
        block: &Block,
        write: &mut impl FnMut(&'static str, EventBody<'_>),
    ) {
        let input;
        let text = block.text.as_str();
        let (name, whole) = match &block.kind {
            BlockKind::Text => ("response.output_text.done", ItemPiece::Text { text }),
            BlockKind::Reasoning => ("response.reasoning_text.done", ItemPiece::Text { text }),
            BlockKind::Call { name, .. } => match output.callee(name) {
                (CallKind::Function, _, name) => (
                    "response.function_call_arguments.done",
                    ItemPiece::Arguments {
                        name,
                        arguments: text,
                    },
                ),
                (CallKind::Custom, ..) => {
                    let rest = std::mem::take(&mut self.input).finish(text);
                    self.grow_input(block, &rest, write);
                    input = custom_input::from_arguments(text);
                    (
                        "response.custom_tool_call_input.done",
                        ItemPiece::Input { input: &input },
                    )
                }
                (CallKind::ToolSearch, ..) => return,
            },
        };
        write(name, self.event(block, whole));
    }

    fn event<'a>(&'a self, block: &Block, piece: ItemPiece<'a>) -> EventBody<'a> {
        let is_text = block.kind == BlockKind::Text && !matches!(piece, ItemPiece::Part { .. });
        EventBody::InItem {
            item_id: &self.id,
            output_index: self.index,
            content_index: self.call.is_none().then_some(0),
            logprobs: is_text.then(Vec::new),
            piece,
        }
    }
}

pub(super) struct ResponseEvents {
    head: Head,
    blocks: Blocks,
    sequence: Sequence,
    open: OpenItem,
    draft: Option<Draft>,
}

impl ResponseEvents {
    pub(super) fn new(head: Head, draft: Option<Draft>) -> Self {
        Self {
            head,
            blocks: Blocks::default(),
            sequence: Sequence::default(),
            open: OpenItem::default(),
            draft,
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
        let (output, status) = (&self.head.output, ResponseStatus::Completed);
        self.blocks.add(step, |index, block, change| {
            self.open
                .change(output, (index, block, change), status, &mut |name, body| {
                    self.sequence.write(name, body, events);
                });
        });
    }

    fn end(&mut self, generation: &Generation, events: &mut Events) {
        let response = self.head.ended(&self.blocks, generation.usage());
        if let Some((index, block)) = self.blocks.last() {
            let close = (index, block, Change::Close);
            self.open.change(
                &self.head.output,
                close,
                response.status,
                &mut |name, body| {
                    self.sequence.write(name, body, events);
                },
            );
        }
        // Before the client hears of the end, so that it can continue at once.
        if let Some(draft) = self.draft.take() {
            draft.save(self.head.id(), &response.to_json(), &self.blocks);
        }
        let name = match response.status {
            ResponseStatus::Incomplete => "response.incomplete",
            _ => "response.completed",
        };
        self.sequence
            .write(name, EventBody::Response { response }, events);
    }

    fn fail(&mut self, error: &Error, _: &Generation, events: &mut Events) {
        let body = EventBody::Failed {
            response: self.head.failed(error),
            error: error.into(),
        };
        self.sequence.write("response.failed", body, events);
    }
}
