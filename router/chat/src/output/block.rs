//! A run of calls: what follows an opening marker, or an answer that starts with JSON.

use super::deltas::Deltas;
use super::format::{Body, CallFormat};
use super::json::JsonCall;
use super::named::NamedCall;
use super::rules::Rules;
use super::step::Step;
use super::xml::XmlCall;

/// More than the markers and white space between two calls.
const MAX_GAP_BYTES: usize = 256;

#[derive(Clone, Debug, Default)]
pub(super) struct Block {
    /// It is JSON with no marker before it.
    bare: bool,
    /// Text read since the last call or closing marker. It is prose unless a call starts.
    held: String,
    /// The end of `held` that may become a marker.
    marker: String,
    call: Option<Call>,
    in_list: bool,
    pub(super) has_calls: bool,
}

#[derive(Clone, Debug)]
enum Call {
    Json(JsonCall),
    Named(NamedCall),
    Xml(XmlCall),
}

impl Block {
    pub(super) fn bare() -> Self {
        Self {
            bare: true,
            ..Self::default()
        }
    }

    /// The body of a message to this tool.
    pub(super) fn addressed_to(tool: usize) -> Self {
        Self {
            call: Some(Call::Named(NamedCall::of(tool))),
            ..Self::default()
        }
    }

    /// Returns false if the block has ended. `c` is then part of what was held.
    pub(super) fn feed(&mut self, c: char, rules: &Rules, out: &mut Deltas) -> bool {
        if self.call.is_some() {
            return self.feed_call(c, rules, out);
        }
        self.held.push(c);
        if self.held.len() > MAX_GAP_BYTES {
            return false;
        }
        if self.marker.is_empty() && c.is_whitespace() {
            return true;
        }
        self.marker.push(c);
        let marker = self.marker.as_str();
        let closers = if self.has_calls {
            &rules.closers[..]
        } else {
            &[]
        };
        // Models often write one closing brace too many.
        if closers.contains(&marker) || (self.has_calls && matches!(marker, "," | ";" | "]" | "}"))
        {
            self.held.clear();
        } else if !rules.openers.contains(&marker) {
            let mut known = rules.openers.iter().chain(closers);
            return known.any(|known| known.starts_with(marker)) || self.start_call(rules, out);
        }
        self.marker.clear();
        true
    }

    /// Reads what proved to be no marker as the start of a call, or of a list of them.
    fn start_call(&mut self, rules: &Rules, out: &mut Deltas) -> bool {
        let text = std::mem::take(&mut self.marker);
        self.held.truncate(self.held.len() - text.len());
        let mut letters = text.chars();
        let syntax = rules.format.and_then(CallFormat::syntax);
        if text.starts_with('[') && !self.has_calls && !self.in_list {
            self.in_list = true;
            self.held.extend(letters.next());
        } else if text.starts_with('{') {
            self.call = Some(Call::Json(JsonCall::new(self.bare)));
            self.held.extend(letters.next());
        } else if let Some(syntax) = syntax {
            self.call = Some(match &syntax.body {
                Body::Xml(tags) => Call::Xml(XmlCall::new(syntax, tags)),
                _ => Call::Named(NamedCall::new(syntax)),
            });
        } else {
            self.held.push_str(&text);
            return false;
        }
        let goes_on = letters.all(|c| self.feed(c, rules, out));
        self.held.extend(letters);
        goes_on
    }

    fn feed_call(&mut self, c: char, rules: &Rules, out: &mut Deltas) -> bool {
        let ended_before = out.ended;
        let step = match &mut self.call {
            Some(Call::Json(call)) => call.feed(c, rules, out),
            Some(Call::Named(call)) => call.feed(c, rules, out),
            Some(Call::Xml(call)) => call.feed(c, rules, out),
            None => Step::Refused,
        };
        let is_over = matches!(&self.call, Some(Call::Json(call)) if call.has_ended());
        let is_call = out.in_call || out.ended > ended_before || is_over;
        match is_call {
            true => self.note_call(),
            false => self.held.push(c),
        }
        if step != Step::More {
            self.call = None;
        }
        step != Step::Refused || (is_call && self.feed(c, rules, out))
    }

    fn note_call(&mut self) {
        self.held.clear();
        self.has_calls = true;
    }

    /// A quicker way than `feed` through what is sure to be inside a call's arguments. Returns the
    /// rest of the text.
    pub(super) fn read_arguments<'a>(
        &mut self,
        text: &'a str,
        rules: &Rules,
        out: &mut Deltas,
    ) -> &'a str {
        let arguments = match &mut self.call {
            Some(Call::Json(call)) => call.open_arguments(),
            Some(Call::Named(call)) => call.open_arguments(),
            Some(Call::Xml(call)) => return call.read_value(text, out),
            None => None,
        };
        arguments.map_or(text, |arguments| arguments.read(text, rules, out))
    }

    /// Whether the latest text is part of a call, or may prove to be.
    pub(super) fn is_reading_call(&self) -> bool {
        self.call.is_some() || !self.marker.is_empty()
    }

    /// The model has ended its answer, so the call that it was writing is complete.
    pub(super) fn close(&mut self, rules: &Rules, out: &mut Deltas) {
        let ended_before = out.ended;
        match &mut self.call.take() {
            Some(Call::Json(call)) => call.close(rules, out),
            Some(Call::Named(call)) => call.close(rules, out),
            Some(Call::Xml(call)) => call.close(rules, out),
            None => {}
        }
        if out.ended > ended_before {
            self.note_call();
        }
    }

    /// What was held back and is no call.
    pub(super) fn into_held(self) -> String {
        self.held
    }
}
