//! Finds stop strings in text that arrives in pieces.
//!
//! The match that ends first wins, and of those the longest, so how the text was cut into tokens
//! makes no difference. This is Knuth-Morris-Pratt rather than a library's search because a stream
//! must also know how much of its tail could still become a match.

use std::sync::Arc;

/// A request's stop strings, none of them empty. Its sequences share them.
#[derive(Clone, Default)]
pub(crate) struct StopStrings(Arc<[Pattern]>);

struct Pattern {
    text: String,
    /// After `n + 1` bytes have matched, the length of the next shorter match.
    fallbacks: Vec<usize>,
}

impl Pattern {
    fn new(text: String) -> Self {
        let mut pattern = Self {
            text,
            fallbacks: vec![0],
        };
        for index in 1..pattern.text.len() {
            let byte = pattern.text.as_bytes()[index];
            let fallback = pattern.advance(pattern.fallbacks[index - 1], byte);
            pattern.fallbacks.push(fallback);
        }
        pattern
    }

    /// How many bytes match after `byte`, if `matched` did before it.
    fn advance(&self, mut matched: usize, byte: u8) -> usize {
        loop {
            if self.text.as_bytes().get(matched) == Some(&byte) {
                return matched + 1;
            }
            if matched == 0 {
                return 0;
            }
            matched = self.fallbacks[matched - 1];
        }
    }
}

impl StopStrings {
    pub(crate) fn new(strings: &[String]) -> Self {
        let strings = strings.iter().filter(|text| !text.is_empty()).cloned();
        Self(strings.map(Pattern::new).collect())
    }

    /// The stop string that is exactly these bytes.
    pub(crate) fn find(&self, bytes: &[u8]) -> Option<&str> {
        let mut texts = self.0.iter().map(|pattern| pattern.text.as_str());
        texts.find(|text| text.as_bytes() == bytes)
    }
}

pub(crate) struct StopMatcher {
    strings: StopStrings,
    /// Whether the matched string stays in the text, in which case nothing is ever held.
    keep_match: bool,
    /// For each string, how many of its bytes end the text so far.
    matched: Vec<usize>,
    held: String,
}

impl StopMatcher {
    pub(crate) fn new(strings: StopStrings, keep_match: bool) -> Self {
        Self {
            matched: vec![0; strings.0.len()],
            strings,
            keep_match,
            held: String::new(),
        }
    }

    /// Replaces the next piece of text with what may be released, and returns the string that
    /// ends the text, if one does. A match counts only while `armed`.
    pub(crate) fn push(&mut self, text: &mut String, armed: bool) -> Option<String> {
        if self.matched.is_empty() {
            return None;
        }
        let found = self.search(text, armed);
        if let Some((end, _)) = found {
            text.truncate(end);
        }
        if !self.keep_match {
            // Whatever matches starts at a character's first byte, as the stop string does.
            let unsure = self.matched.iter().copied().max().unwrap_or(0);
            let withheld = found.as_ref().map_or(unsure, |(_, string)| string.len());
            if withheld > 0 || !self.held.is_empty() {
                self.held.push_str(text);
                text.clear();
                text.extend(self.held.drain(..self.held.len() - withheld));
            }
        }
        found.map(|(_, string)| {
            self.held.clear();
            string
        })
    }

    /// Releases what was held for a match that never came.
    pub(crate) fn finish(&mut self, text: &mut String) {
        text.push_str(&std::mem::take(&mut self.held));
    }

    /// Forgets the text so far, and returns what was held of it.
    pub(crate) fn restart(&mut self) -> String {
        self.matched.fill(0);
        std::mem::take(&mut self.held)
    }

    /// Where in `text` the first match ends, and its string.
    fn search(&mut self, text: &str, armed: bool) -> Option<(usize, String)> {
        for (index, byte) in text.bytes().enumerate() {
            let mut longest = "";
            for (pattern, matched) in self.strings.0.iter().zip(&mut self.matched) {
                *matched = pattern.advance(*matched, byte);
                if *matched == pattern.text.len() && *matched > longest.len() {
                    longest = &pattern.text;
                }
            }
            if armed && !longest.is_empty() {
                return Some((index + 1, longest.into()));
            }
        }
        None
    }
}
