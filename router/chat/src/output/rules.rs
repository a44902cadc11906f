//! What one request's answers may hold, and the markers that follow from that.

use super::format::{Body, CallFormat};
use super::reasoning::{Channels, Reasoning};
use crate::Tool;

#[derive(Debug)]
pub(super) struct Rules {
    pub(super) format: Option<CallFormat>,
    pub(super) tools: Vec<Tool>,
    pub(super) reasoning: Option<Reasoning>,
    /// The markers that come before calls, and after them.
    pub(super) openers: Vec<&'static str>,
    pub(super) closers: Vec<&'static str>,
    /// The markers that end reasoning or a message.
    pub(super) ends: Vec<&'static str>,
    /// The markers that mean something in content and reasoning.
    pub(super) in_prose: Vec<&'static str>,
    all: Vec<&'static str>,
}

impl Rules {
    pub(super) fn new(
        format: Option<CallFormat>,
        tools: Vec<Tool>,
        reasoning: Option<Reasoning>,
    ) -> Self {
        let (openers, closers) = format.map(CallFormat::around).unwrap_or_default();
        let ends = reasoning.map_or_else(Vec::new, |reasoning| match reasoning.channels {
            Some(channels) => channels.message_ends.to_vec(),
            None => vec![reasoning.close],
        });
        let mut in_prose = [&openers[..], &ends].concat();
        let mut all = [&in_prose[..], &closers].concat();
        if let Some(syntax) = format.and_then(CallFormat::syntax) {
            all.extend(syntax.markers());
            // Models forget the tag around a call, and an XML call's own is enough.
            if let Body::Xml(_) = syntax.body {
                in_prose.extend(syntax.before_name.iter().filter(|tag| !tag.is_empty()));
            }
        }
        all.extend(reasoning.map(|reasoning| reasoning.open));
        if let Some(channels) = reasoning.and_then(|reasoning| reasoning.channels) {
            all.extend(channels.header_ends.iter().chain(channels.in_header));
        }
        Self {
            format,
            tools,
            reasoning,
            openers,
            closers,
            ends,
            in_prose,
            all,
        }
    }

    pub(super) fn channels(&self) -> Option<&'static Channels> {
        self.reasoning?.channels
    }

    /// Some markers are several tokens, such as `<`, `｜DSML｜` and `invoke`.
    pub(super) fn is_in_marker(&self, token: &str) -> bool {
        self.all.iter().any(|marker| marker.contains(token))
    }

    pub(super) fn tool_named(&self, name: &str) -> Option<usize> {
        self.tools.iter().position(|tool| tool.name == name)
    }

    pub(super) fn has_tool_starting_with(&self, text: &str) -> bool {
        self.tools.iter().any(|tool| tool.name.starts_with(text))
    }
}
