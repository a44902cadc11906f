//! The parser's states, and what a character does in each.

use std::sync::Arc;

use super::block::Block;
use super::deltas::{Deltas, Prose};
use super::header::{Header, is_cut_header};
use super::markers::MarkerScan;
use super::reasoning::Channels;
use super::rules::Rules;

/// More than the white space and the tag with which a model opens its reasoning.
const MAX_LEAD_BYTES: usize = 64;

#[derive(Clone, Debug)]
pub(super) enum State {
    /// The tag that opens reasoning, and the text so far: white space and a part of that tag.
    BeforeReasoning(&'static str, String),
    Header(&'static Channels, String),
    /// Nothing but white space since the reasoning or a header.
    AfterMarker,
    /// Nothing but white space in the answer.
    BeforeContent,
    Prose(Prose),
    Calls(Box<Calls>),
}

#[derive(Clone, Debug)]
pub(super) struct Calls {
    pub(super) block: Block,
    /// What the text is if the block holds no call.
    pub(super) inside: Prose,
    opener: &'static str,
}

#[derive(Clone, Debug)]
pub(super) struct Machine {
    pub(super) rules: Arc<Rules>,
    pub(super) state: State,
    pub(super) scan: MarkerScan,
    pub(super) out: Deltas,
    /// A call ended the reasoning, whose closing tag may still come.
    left_reasoning_open: bool,
}

impl Machine {
    pub(super) fn new(rules: Rules, state: State, out: Deltas) -> Self {
        Self {
            rules: Arc::new(rules),
            state,
            scan: MarkerScan::default(),
            out,
            left_reasoning_open: false,
        }
    }

    pub(super) fn read(&mut self, mut text: &str) {
        loop {
            if let State::Calls(calls) = &mut self.state {
                text = calls.block.read_arguments(text, &self.rules, &mut self.out);
            }
            let mut letters = text.chars();
            let Some(c) = letters.next() else { return };
            if let Some(again) = self.feed(c) {
                self.read(&again);
            }
            text = letters.as_str();
        }
    }

    /// Returns text that must be read again, in the new state.
    pub(super) fn feed(&mut self, c: char) -> Option<String> {
        match &mut self.state {
            &mut State::Prose(kind) => {
                let release = |c| self.out.prose(kind, c);
                let marker = self.scan.feed(c, &self.rules.in_prose, release)?;
                self.follow_marker(marker, kind)
            }
            State::Calls(calls) => {
                if self.out.rejected || calls.block.feed(c, &self.rules, &mut self.out) {
                    return None;
                }
                self.give_up()
            }
            State::BeforeReasoning(open, text) => {
                text.push(c);
                match open.strip_prefix(text.trim_start()) {
                    Some("") => self.start_reasoning(),
                    Some(_) if text.len() < MAX_LEAD_BYTES => None,
                    _ => self.give_up(),
                }
            }
            State::Header(channels, text) => {
                text.push(c);
                match Header::read(text, channels, &self.rules) {
                    Header::Unfinished => None,
                    Header::Absent => {
                        let text = std::mem::take(text);
                        self.resume_content();
                        Some(text)
                    }
                    Header::Reasoning => self.start_reasoning(),
                    Header::Content(end) => {
                        self.resume_content();
                        self.rules.openers.contains(&end).then(|| end.into())
                    }
                    Header::Call(tool) => {
                        self.start_calls(Block::addressed_to(tool), Prose::Content, "")
                    }
                }
            }
            State::AfterMarker | State::BeforeContent if c.is_whitespace() => {
                self.out.prose(Prose::Content, c);
                None
            }
            State::AfterMarker => {
                self.state = State::BeforeContent;
                Some(c.into())
            }
            State::BeforeContent => {
                let format = self.rules.format.filter(|_| matches!(c, '{' | '['));
                self.state = State::Prose(Prose::Content);
                if format.is_some_and(|format| format.allows_bare_json()) {
                    self.start_calls(Block::bare(), Prose::Content, "");
                }
                self.feed(c)
            }
        }
    }

    /// Leaves a state that holds text back, and returns that text; `None` in other states.
    pub(super) fn give_up(&mut self) -> Option<String> {
        match std::mem::replace(&mut self.state, State::BeforeContent) {
            State::BeforeReasoning(_, text) => Some(text),
            State::Header(_, text) => {
                self.resume_content();
                (!is_cut_header(&text)).then_some(text)
            }
            State::Calls(calls) if self.out.rejected => {
                self.state = State::Calls(calls);
                None
            }
            State::Calls(calls) if calls.block.has_calls => {
                self.left_reasoning_open |= calls.inside == Prose::Reasoning;
                self.out.resume(Prose::Content);
                self.state = State::Prose(Prose::Content);
                Some(calls.block.into_held())
            }
            State::Calls(calls) => {
                self.out.text(calls.inside, calls.opener);
                self.state = State::Prose(calls.inside);
                let held = calls.block.into_held();
                Some(held.get(calls.opener.len()..).unwrap_or_default().into())
            }
            state => {
                self.state = state;
                None
            }
        }
    }

    fn follow_marker(&mut self, marker: &'static str, kind: Prose) -> Option<String> {
        if !self.rules.ends.contains(&marker) {
            return self.start_calls(Block::default(), kind, marker);
        }
        if let Some(channels) = self.rules.channels() {
            self.out.marker();
            self.state = State::Header(channels, String::new());
        } else if kind == Prose::Reasoning {
            self.resume_content();
        } else if !std::mem::take(&mut self.left_reasoning_open) {
            self.out.text(kind, marker);
        }
        None
    }

    /// The block reads its opener too.
    fn start_calls(&mut self, block: Block, inside: Prose, opener: &'static str) -> Option<String> {
        self.state = State::Calls(Box::new(Calls {
            block,
            inside,
            opener,
        }));
        Some(opener.into())
    }

    fn start_reasoning(&mut self) -> Option<String> {
        self.out.resume(Prose::Reasoning);
        self.state = State::Prose(Prose::Reasoning);
        None
    }

    fn resume_content(&mut self) {
        self.out.resume(Prose::Content);
        self.state = State::AfterMarker;
    }
}
