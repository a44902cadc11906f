//! A run of calls: what follows an opening marker, or an answer that starts with JSON.

use super::deltas::Deltas;
use super::format::CallFormat;
use super::json::{JsonCall, NamedCall};
use super::step::Step;
use super::xml::XmlCall;
use crate::Tool;

#[derive(Clone, Debug)]
pub(super) struct Block {
    format: CallFormat,
    bare: bool,
    /// Text read since the last call. It becomes content unless another call starts.
    held: String,
    call: Option<Call>,
    in_list: bool,
    has_calls: bool,
}

#[derive(Clone, Debug)]
enum Call {
    Json(JsonCall),
    Named(NamedCall),
    Xml(XmlCall),
}

impl Block {
    /// `marker` is empty for JSON with no marker before it.
    pub(super) fn new(format: CallFormat, marker: &str) -> Self {
        Self {
            format,
            bare: marker.is_empty(),
            held: marker.to_owned(),
            call: None,
            in_list: false,
            has_calls: false,
        }
    }

    /// Returns false if `c` is not part of the block, which has then ended.
    pub(super) fn feed(&mut self, c: char, tools: &[Tool], out: &mut Deltas) -> bool {
        let (step, started) = match &mut self.call {
            Some(Call::Json(call)) => (call.feed(c, tools, out), call.started),
            Some(Call::Named(call)) => (call.feed(c, out), call.started),
            Some(Call::Xml(call)) => (call.feed(c, tools, out), call.started),
            None => return self.feed_between_calls(c, tools, out),
        };
        if started {
            self.held.clear();
            self.has_calls = true;
        } else if step != Step::Refused {
            self.held.push(c);
        }
        if step == Step::Done {
            self.call = None;
        }
        step != Step::Refused
    }

    fn feed_between_calls(&mut self, c: char, tools: &[Tool], out: &mut Deltas) -> bool {
        let first = !self.has_calls && !self.in_list;
        match c {
            _ if c.is_whitespace() => {}
            // Models often write one closing brace too many.
            ',' | ';' | ']' | '}' if self.has_calls => return true,
            '[' if first => self.in_list = true,
            '{' => self.call = Some(Call::Json(JsonCall::new(self.bare))),
            _ => {
                self.call = Some(match self.format {
                    CallFormat::QwenXml if first => Call::Xml(XmlCall::default()),
                    CallFormat::Mistral if first => Call::Named(NamedCall::default()),
                    _ => return false,
                });
                return self.feed(c, tools, out);
            }
        }
        self.held.push(c);
        true
    }

    pub(super) fn is_in_call(&self) -> bool {
        self.call.is_some()
    }

    /// Gives out what was held back.
    pub(super) fn end(&mut self, out: &mut Deltas) {
        if let Some(Call::Xml(call)) = &mut self.call {
            call.finish(out);
        }
        if self.has_calls {
            out.end_calls();
        }
        out.content(&self.held);
    }
}
