//! The header of a message, for models whose turn is a series of them.

use super::format::{CallFormat, FUNCTIONS};
use super::reasoning::Channels;
use super::rules::Rules;

const MAX_BYTES: usize = 512;
const RECIPIENT: &str = "to=";

pub(super) enum Header {
    Unfinished,
    /// The text is no header, and so is content.
    Absent,
    Reasoning,
    /// With the marker that ended the header.
    Content(&'static str),
    /// The body holds the arguments for this tool.
    Call(usize),
}

impl Header {
    pub(super) fn read(text: &str, channels: &Channels, rules: &Rules) -> Self {
        let Some(end) = channels
            .header_ends
            .iter()
            .find(|end| text.ends_with(**end))
        else {
            return match text.len() <= MAX_BYTES && may_be_header(text.trim_start(), rules) {
                true => Self::Unfinished,
                false => Self::Absent,
            };
        };
        match recipient(text).and_then(|name| rules.tool_named(name)) {
            Some(tool) if rules.format == Some(CallFormat::Harmony) => Self::Call(tool),
            _ if text.contains(channels.of_reasoning) => Self::Reasoning,
            _ => Self::Content(end),
        }
    }
}

/// Whether text at which the answer ended was part of a header, rather than a short answer.
pub(super) fn is_cut_header(text: &str) -> bool {
    text.contains("<|") || text.contains(RECIPIENT)
}

/// A header starts with a marker, the role, the recipient or a tool's name.
fn may_be_header(text: &str, rules: &Rules) -> bool {
    let starts = ["<|", "assistant", RECIPIENT];
    let name = text.split('<').next().unwrap_or_default();
    (starts.iter()).any(|start| start.starts_with(text) || text.starts_with(start))
        || (!name.is_empty() && rules.has_tool_starting_with(name))
}

fn recipient(header: &str) -> Option<&str> {
    let (_, rest) = header.split_once(RECIPIENT)?;
    let name = rest.split([' ', '<']).next()?;
    Some(name.strip_prefix(FUNCTIONS).unwrap_or(name))
}
