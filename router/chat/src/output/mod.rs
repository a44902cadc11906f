//! Splits a model's text into content, reasoning and tool calls as it arrives.
//!
//! The parser takes one character at a time and never rereads more than a marker's length, so
//! its time is linear and its result does not depend on where the text was cut.

mod block;
mod deltas;
pub(crate) mod format;
mod json;
mod markers;
mod step;
mod xml;

use std::sync::Arc;

use block::Block;
pub use deltas::Delta;
use deltas::{Deltas, Prose};
use format::{CallFormat, Tags, XML_FUNCTION};
use markers::MarkerScan;

use crate::Tool;

/// What an answer may hold.
pub(crate) struct Expected {
    pub(crate) calls: Option<CallFormat>,
    pub(crate) tools: Vec<Tool>,
    pub(crate) single_call: bool,
    pub(crate) short_ids: bool,
    pub(crate) reasoning: Option<Tags>,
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
pub struct OutputParser {
    format: Option<CallFormat>,
    tools: Arc<[Tool]>,
    reasoning: Option<Tags>,
    /// The markers that mean something in content.
    markers: Vec<&'static str>,
    state: State,
    scan: MarkerScan,
    out: Deltas,
    ended_in_call: bool,
}

#[derive(Clone, Debug)]
enum State {
    /// Nothing but white space and this much of the tag that opens reasoning.
    BeforeReasoning(Tags, usize),
    Reasoning(Tags),
    /// Nothing but white space since the start or the reasoning.
    BeforeContent,
    Content,
    Calls(Box<Block>),
}

impl OutputParser {
    /// `None` if the answer can only be content.
    pub(crate) fn new(expected: Expected) -> Option<Self> {
        let state = match (expected.start, expected.reasoning) {
            (Start::MidContent, _) => expected.calls.map(|_| State::Content)?,
            (_, None) => expected.calls.map(|_| State::BeforeContent)?,
            (Start::NewAnswer, Some(tags)) => State::BeforeReasoning(tags, 0),
            (_, Some(tags)) => State::Reasoning(tags),
        };
        let mut out = Deltas::default();
        out.short_ids = expected.short_ids;
        out.single_call = expected.single_call;
        if expected.start == Start::NewReasoning {
            out.marker();
        }
        Some(Self {
            format: expected.calls,
            tools: expected.tools.into(),
            reasoning: expected.reasoning,
            markers: expected.calls.map(CallFormat::openers).unwrap_or_default(),
            state,
            scan: MarkerScan::default(),
            out,
            ended_in_call: false,
        })
    }

    /// Whether the parser needs this special token's text, which decoding would otherwise skip.
    pub fn is_marker(&self, token: &str) -> bool {
        let of_calls = |format: CallFormat| {
            self.markers.contains(&token)
                || format.closer() == Some(token)
                || format.separators().contains(&token)
        };
        self.format.is_some_and(of_calls)
            || (self.reasoning).is_some_and(|tags| token == tags.open || token == tags.close)
    }

    /// Reads more text, and appends what is now certain to `deltas`.
    pub fn push(&mut self, text: &str, deltas: &mut Vec<Delta>) {
        text.chars().for_each(|c| self.feed(c));
        deltas.append(&mut self.out.ready);
    }

    /// Ends the answer, and appends what was held back.
    pub fn finish(&mut self, deltas: &mut Vec<Delta>) {
        let kind = match self.state {
            State::Reasoning(_) => Prose::Reasoning,
            _ => Prose::Content,
        };
        match std::mem::replace(&mut self.state, State::Content) {
            State::BeforeReasoning(tags, read) => self.out.content(&tags.open[..read]),
            State::Calls(mut block) => {
                self.ended_in_call = block.is_in_call();
                block.end(&mut self.out);
            }
            _ => {}
        }
        for c in self.scan.take().chars() {
            self.out.prose(kind, c);
        }
        self.out.finish(kind);
        deltas.append(&mut self.out.ready);
    }

    /// How many calls have begun.
    pub fn tool_calls(&self) -> usize {
        self.out.calls
    }

    /// After `finish`: whether the text broke off inside a call.
    pub fn ended_in_call(&self) -> bool {
        self.ended_in_call
    }

    /// The text that would end the model's reasoning; `None` if this answer can have none.
    pub fn end_of_reasoning(&self) -> Option<String> {
        self.reasoning.map(Tags::closing)
    }

    pub fn is_reasoning(&self) -> bool {
        matches!(self.state, State::Reasoning(_))
    }

    fn feed(&mut self, c: char) {
        match &mut self.state {
            State::BeforeReasoning(_, 0) | State::BeforeContent if c.is_whitespace() => {
                self.out.prose(Prose::Content, c);
            }
            &mut State::BeforeReasoning(tags, read) => self.feed_before_reasoning(c, tags, read),
            State::Reasoning(tags) => {
                let release = |c| self.out.prose(Prose::Reasoning, c);
                if self.scan.feed(c, &[tags.close], release).is_some() {
                    self.out.marker();
                    self.state = State::BeforeContent;
                }
            }
            State::BeforeContent => {
                self.state = match self.format {
                    Some(format) if format.allows_bare_json() && matches!(c, '{' | '[') => {
                        State::Calls(Box::new(Block::new(format, "")))
                    }
                    _ => State::Content,
                };
                self.feed(c);
            }
            State::Content => self.feed_content(c),
            State::Calls(block) => {
                if !block.feed(c, &self.tools, &mut self.out) {
                    block.end(&mut self.out);
                    self.state = State::Content;
                    // The tag that closes calls counts as a marker only once there has been a call.
                    let closer = self.format.and_then(CallFormat::closer);
                    let is_new =
                        |closer: &&str| self.out.calls > 0 && !self.markers.contains(closer);
                    self.markers.extend(closer.filter(is_new));
                    self.feed(c);
                }
            }
        }
    }

    fn feed_before_reasoning(&mut self, c: char, tags: Tags, read: usize) {
        match tags.open[read..].strip_prefix(c) {
            Some("") => {
                self.out.marker();
                self.state = State::Reasoning(tags);
            }
            Some(_) => self.state = State::BeforeReasoning(tags, read + c.len_utf8()),
            None => {
                self.state = State::BeforeContent;
                (tags.open[..read].chars().chain([c])).for_each(|c| self.feed(c));
            }
        }
    }

    fn feed_content(&mut self, c: char) {
        let release = |c| self.out.prose(Prose::Content, c);
        let (Some(marker), Some(format)) = (self.scan.feed(c, &self.markers, release), self.format)
        else {
            return;
        };
        if marker == XML_FUNCTION {
            self.state = State::Calls(Box::new(Block::new(format, "")));
            marker.chars().for_each(|c| self.feed(c));
        } else if Some(marker) != format.closer() {
            self.state = State::Calls(Box::new(Block::new(format, marker)));
        }
    }
}
