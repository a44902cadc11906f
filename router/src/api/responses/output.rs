//! The items of a response's output, one for each block of the answer.

use std::collections::HashMap;

use serde::Serialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::custom_input;
use super::ids::ResponseId;
use super::tools::{CallKind, Callee, Function};
use crate::api::blocks::{Block, BlockKind};

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum ResponseStatus {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

#[derive(Serialize, ToSchema)]
pub(super) struct OutputItem<'a> {
    #[serde(flatten)]
    body: ItemBody<'a>,
    id: String,
    status: ResponseStatus,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ItemBody<'a> {
    Message {
        role: &'static str,
        content: Vec<OutputPart<'a>>,
    },
    Reasoning {
        summary: Vec<String>,
        content: Vec<OutputPart<'a>>,
    },
    FunctionCall {
        call_id: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        namespace: Option<&'a str>,
        name: &'a str,
        arguments: &'a str,
    },
    CustomToolCall {
        call_id: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        namespace: Option<&'a str>,
        name: &'a str,
        input: String,
    },
    ToolSearchCall {
        call_id: &'a str,
        execution: &'static str,
        /// Empty if the call was cut short.
        #[schema(value_type = Object)]
        arguments: Map<String, Value>,
    },
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum OutputPart<'a> {
    OutputText {
        text: &'a str,
        annotations: Vec<String>,
        logprobs: Vec<String>,
    },
    ReasoningText {
        text: &'a str,
    },
}

impl<'a> OutputPart<'a> {
    /// A call has no parts.
    pub(super) fn of(Block { kind, text }: &'a Block) -> Option<Self> {
        match kind {
            BlockKind::Text => Some(Self::OutputText {
                text,
                annotations: Vec::new(),
                logprobs: Vec::new(),
            }),
            BlockKind::Reasoning => Some(Self::ReasoningText { text }),
            BlockKind::Call { .. } => None,
        }
    }
}

/// Turns one response's blocks into items.
pub(super) struct Output {
    response: ResponseId,
    /// By the name that the model sees.
    callees: HashMap<String, Callee>,
}

impl Output {
    pub(super) fn new(response: ResponseId, functions: Vec<Function>) -> Self {
        let entry = |function: Function| (function.name(), function.callee);
        Self {
            response,
            callees: functions.into_iter().map(entry).collect(),
        }
    }

    /// The kind of tool that a call is for, its namespace and its own name.
    pub(super) fn callee<'a>(&'a self, name: &'a str) -> (CallKind, Option<&'a str>, &'a str) {
        match self.callees.get(name) {
            Some(callee) => (callee.kind, callee.namespace.as_deref(), &callee.name),
            None => (CallKind::Function, None, name),
        }
    }

    pub(super) fn item<'a>(
        &'a self,
        index: usize,
        block: &'a Block,
        status: ResponseStatus,
    ) -> OutputItem<'a> {
        // A stream adds an item's part in an event of its own.
        let part = OutputPart::of(block).filter(|_| status != ResponseStatus::InProgress);
        let content = part.into_iter().collect();
        let body = match &block.kind {
            BlockKind::Text => ItemBody::Message {
                role: "assistant",
                content,
            },
            BlockKind::Reasoning => ItemBody::Reasoning {
                summary: Vec::new(),
                content,
            },
            BlockKind::Call { id, name } => self.call(id, name, &block.text),
        };
        OutputItem {
            body,
            id: self.item_id(index, block),
            status,
        }
    }

    pub(super) fn item_id(&self, index: usize, block: &Block) -> String {
        let prefix = match &block.kind {
            BlockKind::Text => "msg",
            BlockKind::Reasoning => "rs",
            BlockKind::Call { name, .. } => match self.callee(name).0 {
                CallKind::Function => "fc",
                CallKind::Custom => "ctc",
                CallKind::ToolSearch => "tsc",
            },
        };
        self.response.item(prefix, index)
    }

    fn call<'a>(&'a self, call_id: &'a str, name: &'a str, arguments: &'a str) -> ItemBody<'a> {
        let (kind, namespace, name) = self.callee(name);
        match kind {
            CallKind::Function => ItemBody::FunctionCall {
                call_id,
                namespace,
                name,
                arguments,
            },
            CallKind::Custom => ItemBody::CustomToolCall {
                call_id,
                namespace,
                name,
                input: custom_input::from_arguments(arguments),
            },
            CallKind::ToolSearch => ItemBody::ToolSearchCall {
                call_id,
                execution: "client",
                arguments: serde_json::from_str(arguments).unwrap_or_default(),
            },
        }
    }
}
