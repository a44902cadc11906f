//! What the parser gives out.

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
    /// White space that is given out only if more prose follows it.
    space: String,
    after_marker: bool,
    has_content: bool,
    dropping: bool,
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
        self.space.push(c);
        self.release_space(kind);
    }

    pub(super) fn content(&mut self, text: &str) {
        text.chars().for_each(|c| self.prose(Prose::Content, c));
    }

    pub(super) fn release_space(&mut self, kind: Prose) {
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

    pub(super) fn start_call(&mut self, name: &str) {
        self.marker();
        self.dropping = self.single_call && self.calls > 0;
        if self.dropping {
            return;
        }
        let (prefix, length) = if self.short_ids {
            ("", 9)
        } else {
            ("call_", 24)
        };
        let random = std::iter::repeat_with(fastrand::alphanumeric).take(length);
        self.ready.push(Delta::ToolCall {
            index: self.calls,
            id: prefix.chars().chain(random).collect(),
            name: name.to_owned(),
        });
        self.calls += 1;
    }

    pub(super) fn arguments(&mut self, piece: &str) {
        match self.ready.last_mut() {
            _ if piece.is_empty() || self.dropping => {}
            Some(Delta::Arguments { text, .. }) => text.push_str(piece),
            _ => self.ready.push(Delta::Arguments {
                index: self.calls.saturating_sub(1),
                text: piece.to_owned(),
            }),
        }
    }

    /// A block of calls has ended. Prose on both sides of it must not run together.
    pub(super) fn end_calls(&mut self) {
        self.marker();
        if self.has_content {
            self.space.push('\n');
        }
    }

    /// The answer has ended; white space at its end stays unless it follows a marker.
    pub(super) fn finish(&mut self, kind: Prose) {
        if !self.after_marker {
            self.release_space(kind);
        }
    }
}
