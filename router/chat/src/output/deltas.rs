//! What the parser gives out.

use super::strict::surely_fits;
use crate::Tool;

/// A piece of the answer. Its text is never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Delta {
    Content(String),
    Reasoning(String),
    /// A call begins. `index` counts from 0, and the call's `Arguments` come next.
    ToolCall {
        index: usize,
        id: String,
        name: String,
    },
    /// A piece of the JSON text of a call's arguments.
    Arguments {
        index: usize,
        text: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Prose {
    Content,
    Reasoning,
}

/// Gathers deltas, merging neighbours of one kind and dropping white space beside markers.
#[derive(Clone, Debug, Default)]
pub(super) struct Deltas {
    pub(super) ready: Vec<Delta>,
    pub(super) calls: usize,
    /// Mistral's templates take no other ids than nine letters and digits.
    pub(super) short_ids: bool,
    /// Calls after the first are dropped.
    pub(super) single_call: bool,
    /// A call's arguments have begun and not ended.
    pub(super) in_call: bool,
    /// How many calls have ended, those that were not given out included.
    pub(super) ended: usize,
    /// Calls of `strict` tools are held back until they are known to fit.
    pub(super) checks_calls: bool,
    /// One did not fit, and nothing more is given out until it is written again.
    pub(super) rejected: bool,
    unchecked: Option<Unchecked>,
    /// White space that is given out only if more prose follows it.
    space: String,
    after_marker: bool,
    has_content: bool,
    has_reasoning: bool,
    dropping: bool,
}

#[derive(Clone, Debug)]
struct Unchecked {
    id: String,
    name: String,
    arguments: String,
}

impl Deltas {
    pub(super) fn prose(&mut self, kind: Prose, c: char) {
        if c.is_whitespace() {
            if !self.after_marker {
                self.space.push(c);
            }
            return;
        }
        self.after_marker = false;
        self.has_content |= kind == Prose::Content;
        self.has_reasoning |= kind == Prose::Reasoning;
        self.space.push(c);
        self.release_space(kind);
    }

    pub(super) fn text(&mut self, kind: Prose, text: &str) {
        text.chars().for_each(|c| self.prose(kind, c));
    }

    fn release_space(&mut self, kind: Prose) {
        match (self.ready.last_mut(), kind) {
            _ if self.space.is_empty() => {}
            (Some(Delta::Content(text)), Prose::Content)
            | (Some(Delta::Reasoning(text)), Prose::Reasoning) => text.push_str(&self.space),
            (_, Prose::Content) => self.ready.push(Delta::Content(self.space.clone())),
            (_, Prose::Reasoning) => self.ready.push(Delta::Reasoning(self.space.clone())),
        }
        self.space.clear();
    }

    /// A marker was read, so the white space on either side of it is layout.
    pub(super) fn marker(&mut self) {
        self.space.clear();
        self.after_marker = true;
    }

    /// Prose goes on after calls or in a new message, and must not run into what came before.
    pub(super) fn resume(&mut self, kind: Prose) {
        self.marker();
        let has_text = match kind {
            Prose::Content => self.has_content,
            Prose::Reasoning => self.has_reasoning,
        };
        if has_text {
            self.space.push('\n');
        }
    }

    /// `id` is the model's own, if it writes one that it must get back.
    pub(super) fn start_call(&mut self, tool: &Tool, id: Option<String>) {
        self.marker();
        self.in_call = true;
        self.dropping = self.single_call && self.calls > 0;
        if self.dropping {
            return;
        }
        let (id, name) = (id.unwrap_or_else(|| self.new_id()), tool.name.clone());
        if self.checks_calls && tool.strict {
            self.unchecked = Some(Unchecked {
                id,
                name,
                arguments: String::new(),
            });
        } else {
            self.announce(id, name);
        }
    }

    fn new_id(&self) -> String {
        let (prefix, length) = if self.short_ids {
            ("", 9)
        } else {
            ("call_", 24)
        };
        let random = std::iter::repeat_with(fastrand::alphanumeric).take(length);
        prefix.chars().chain(random).collect()
    }

    fn announce(&mut self, id: String, name: String) {
        let index = self.calls;
        self.ready.push(Delta::ToolCall { index, id, name });
        self.calls += 1;
    }

    pub(super) fn arguments(&mut self, piece: &str) {
        match (&mut self.unchecked, self.ready.last_mut()) {
            _ if piece.is_empty() || self.dropping => {}
            (Some(call), _) => call.arguments.push_str(piece),
            (_, Some(Delta::Arguments { text, .. })) => text.push_str(piece),
            _ => self.ready.push(Delta::Arguments {
                index: self.calls.saturating_sub(1),
                text: with_room(piece),
            }),
        }
    }

    pub(super) fn end_call(&mut self, tool: &Tool) {
        self.in_call = false;
        self.ended += 1;
        let is_wrong = |call: &mut Unchecked| !surely_fits(&call.arguments, tool);
        self.rejected |= self.unchecked.take_if(is_wrong).is_some();
        self.release_call();
    }

    pub(super) fn call_without_arguments(&mut self, tool: &Tool, id: Option<String>) {
        self.start_call(tool, id);
        self.arguments("{}");
        self.end_call(tool);
    }

    fn release_call(&mut self) {
        if let Some(call) = self.unchecked.take() {
            self.announce(call.id, call.name);
            self.arguments(&call.arguments);
        }
    }

    /// The answer has ended; white space at its end stays unless it follows a marker.
    pub(super) fn finish(&mut self, kind: Prose) {
        self.release_call();
        if !self.after_marker {
            self.release_space(kind);
        }
    }

    /// Whether a call that was given out is unfinished.
    pub(super) fn has_open_call(&self) -> bool {
        self.in_call && !self.dropping
    }
}

/// The rest of a token's text then fits with no second allocation.
fn with_room(piece: &str) -> String {
    let mut text = String::with_capacity(piece.len().max(16));
    text.push_str(piece);
    text
}
