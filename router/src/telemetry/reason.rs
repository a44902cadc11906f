//! Why a request was refused, with nothing of what it said.

use crate::{Error, ErrorKind};

const LONGEST_NAME: usize = 80;

/// The `err` label of `tgi_request_failure`.
pub(super) fn label(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::Template => "template",
        ErrorKind::Unavailable => "draining",
        kind => kind.name(),
    }
}

/// The message up to its first colon or double quote, after which parsers and templates quote the
/// request. Of what stands in backticks, only names are kept.
pub(super) fn reason(error: &Error) -> String {
    let in_name = |c: char| c.is_ascii_alphanumeric() || "_-./[]$".contains(c);
    let mut reason = String::new();
    let message = error.to_string();
    // A path into the body can hold the client's own keys, and so backticks.
    let field = error
        .field()
        .map(|field| (field, field.len() + "`` ".len()));
    let name = |text: &str, reason: &mut String| {
        let is_name = text.len() <= LONGEST_NAME && text.chars().all(in_name);
        reason.extend(["`", if is_name { text } else { "..." }, "`"]);
    };
    if let Some((field, _)) = field {
        name(field, &mut reason);
        reason.push(' ');
    }
    let rest = &message[field.map_or(0, |(_, length)| length)..];
    // What follows this one colon is our own text.
    let rest = rest.strip_prefix("is invalid: ").map_or(rest, |own| {
        reason.push_str("is invalid, as ");
        own
    });
    for (index, piece) in rest.split('`').enumerate() {
        if index % 2 == 1 {
            name(piece, &mut reason);
        } else if let Some(end) = piece.find([':', '"']) {
            reason.push_str(piece[..end].trim_end());
            break;
        } else {
            reason.push_str(piece);
        }
    }
    reason
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reason_keeps_names_and_numbers_and_nothing_that_is_quoted() {
        for (field, problem, expected) in [
            (
                "top_p",
                "must be below 1, not 7",
                "`top_p` must be below 1, not 7",
            ),
            (
                "input[0]",
                "holds `input_image`, but",
                "`input[0]` holds `input_image`, but",
            ),
            (
                "input[0]",
                "holds `my secret`, but",
                "`input[0]` holds `...`, but",
            ),
            (
                "n",
                "is wrong: invalid type: string \"secret\"",
                "`n` is wrong",
            ),
            (
                "tools",
                "is invalid: two are named \"secret\"",
                "`tools` is invalid, as two are named",
            ),
            ("tools", "names \"secret\" twice", "`tools` names"),
            ("logit_bias.a`my secret`", "is wrong: so", "`...` is wrong"),
        ] {
            assert_eq!(reason(&Error::invalid(field, problem)), expected);
        }
        let raised = Error::new(ErrorKind::Template, "the template refused: `secret`");
        assert_eq!(reason(&raised), "the template refused");
    }
}
