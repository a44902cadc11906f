//! The result type that the character-by-character parsers of tool calls share.

/// A parser's result for one character.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Step {
    More,
    /// The character completed what was being parsed.
    Done,
    /// The character is not part of it, and parsing stops.
    Refused,
}
