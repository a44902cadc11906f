//! Splits a model's text into content, reasoning and tool calls as it arrives.
//!
//! The parser takes one character at a time, so its result does not depend on where the text was
//! cut. It reads again only what looked like the start of a call or a header and was none.

mod arguments;
mod block;
mod deltas;
pub(crate) mod format;
mod header;
mod json;
mod literal;
mod machine;
mod markers;
mod name;
mod named;
mod quoted;
pub(crate) mod reasoning;
mod rules;
mod scalars;
mod step;
mod strict;
mod types;
mod xml;

use std::sync::Arc;

pub use deltas::Delta;
use deltas::{Deltas, Prose};
use format::CallFormat;
use machine::{Machine, State};
pub use reasoning::EndOfReasoning;
use reasoning::Reasoning;
use rules::Rules;

use crate::Tool;

/// What an answer may hold.
pub(crate) struct Expected {
    pub(crate) calls: Option<CallFormat>,
    pub(crate) tools: Vec<Tool>,
    pub(crate) single_call: bool,
    pub(crate) short_ids: bool,
    pub(crate) reasoning: Option<Reasoning>,
    pub(crate) start: Start,
}

/// The parser's state at the end of the prompt.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Start {
    NewAnswer,
    NewReasoning,
    MidReasoning,
    MidContent,
}

/// Reads one answer. Clone it before the first `push` for each further sample.
#[derive(Clone, Debug)]
pub struct OutputParser(Machine);

impl OutputParser {
    /// `None` if the answer can only be content.
    pub(crate) fn new(expected: Expected) -> Option<Self> {
        let rules = Rules::new(expected.calls, expected.tools, expected.reasoning);
        let state = match (expected.start, rules.reasoning, rules.channels()) {
            (Start::MidContent, _, Some(_)) => State::Prose(Prose::Content),
            (Start::MidContent, ..) => rules.format.map(|_| State::Prose(Prose::Content))?,
            (_, None, _) => rules.format.map(|_| State::BeforeContent)?,
            (Start::NewAnswer, _, Some(channels)) => State::Header(channels, String::new()),
            (Start::NewAnswer, Some(tags), _) => State::BeforeReasoning(tags.open, String::new()),
            _ => State::Prose(Prose::Reasoning),
        };
        let mut out = Deltas::default();
        out.short_ids = expected.short_ids;
        out.single_call = expected.single_call;
        out.checks_calls = rules.format != Some(CallFormat::Constrained);
        if expected.start == Start::NewReasoning {
            out.marker();
        }
        Some(Self(Machine::new(rules, state, out)))
    }

    /// Whether the parser needs this special token's text, which decoding would otherwise skip:
    /// it is part of a marker, or of a call's arguments.
    pub fn is_marker(&self, token: &str) -> bool {
        self.0.out.in_call || self.0.rules.is_in_marker(token)
    }

    /// Reads more text, and appends what is now certain to `deltas`.
    pub fn push(&mut self, text: &str, deltas: &mut Vec<Delta>) {
        self.0.read(text);
        deltas.append(&mut self.0.out.ready);
    }

    /// Whether the next text may be reasoning, a header or the layout after one.
    pub fn precedes_answer(&self) -> bool {
        self.is_reasoning()
            || matches!(
                self.0.state,
                State::BeforeReasoning(..) | State::Header(..) | State::AfterMarker
            )
    }

    /// Reads as far as the answer, and leaves in `text` what the caller must still `push`. That
    /// may start with earlier text, which has only now proved to be part of the answer.
    pub fn push_up_to_answer(&mut self, text: &mut String, last: bool, deltas: &mut Vec<Delta>) {
        let mut read = 0;
        while self.precedes_answer() {
            let again = match text[read..].chars().next() {
                Some(c) => {
                    read += c.len_utf8();
                    self.0.feed(c)
                }
                None => match last.then(|| self.0.give_up()).flatten() {
                    None => break,
                    again => again,
                },
            };
            if let Some(again) = again {
                text.replace_range(..std::mem::take(&mut read), &again);
            }
        }
        text.drain(..read);
        deltas.append(&mut self.0.out.ready);
    }

    /// The model has ended its answer. Appends what was held back, and closes an open call.
    pub fn finish(&mut self, deltas: &mut Vec<Delta>) {
        if let State::Calls(calls) = &mut self.0.state
            && !self.0.out.rejected
        {
            calls.block.close(&self.0.rules, &mut self.0.out);
        }
        self.cut(deltas);
    }

    /// The answer was cut short. An open call's JSON stays open, since arguments may be missing.
    pub fn cut(&mut self, deltas: &mut Vec<Delta>) {
        while let Some(again) = self.0.give_up() {
            self.0.read(&again);
        }
        let kind = match self.is_reasoning() {
            true => Prose::Reasoning,
            false => Prose::Content,
        };
        self.0.out.text(kind, &self.0.scan.take());
        self.0.out.finish(kind);
        deltas.append(&mut self.0.out.ready);
    }

    /// How many calls have begun.
    pub fn tool_calls(&self) -> usize {
        self.0.out.calls
    }

    /// After `cut`: whether the text broke off inside a call.
    pub fn ended_in_call(&self) -> bool {
        self.0.out.has_open_call()
    }

    /// `None` if this answer can have no reasoning.
    pub fn end_of_reasoning(&self) -> Option<EndOfReasoning> {
        let may_call =
            (self.0.rules.format).is_some_and(|format| format != CallFormat::Constrained);
        self.0.rules.reasoning.map(|tags| tags.end(may_call))
    }

    pub fn is_reasoning(&self) -> bool {
        match &self.0.state {
            State::Prose(kind) => *kind == Prose::Reasoning,
            State::Calls(calls) => calls.inside == Prose::Reasoning && !calls.block.has_calls,
            _ => false,
        }
    }

    /// Whether the latest text is part of a call, or may prove to be.
    pub fn is_reading_call(&self) -> bool {
        match &self.0.state {
            State::Calls(calls) => calls.block.is_reading_call(),
            _ => !self.0.scan.is_empty(),
        }
    }

    /// Whether a call of a `strict` tool was withheld. All text after it is ignored.
    pub fn has_rejected_call(&self) -> bool {
        self.0.out.rejected
    }

    /// The rejected call will be written again, under [`crate::ChatPrompt::strict_schema`].
    pub fn expect_constrained_call(&mut self) {
        let tools = self.0.rules.tools.clone();
        self.0.rules = Arc::new(Rules::new(Some(CallFormat::Constrained), tools, None));
        (self.0.out.rejected, self.0.out.checks_calls) = (false, false);
        self.0.state = State::BeforeContent;
    }
}
