//! The words of a Lark grammar.

const SIGNS: [&str; 17] = [
    "->", "..", ".", ":", "|", "(", ")", "[", "]", "{", "}", ",", "?", "*", "+", "~", "!",
];

#[derive(Debug, PartialEq)]
pub(super) enum Token<'a> {
    /// A name, a number, or a directive with its `%`.
    Word(&'a str),
    Sign(&'static str),
    /// A string, a range or a regular expression, in the syntax of Rust's `regex`.
    Literal(String),
}

/// One rule or directive, and the line on which it starts.
pub(super) struct Statement<'a> {
    pub(super) line: &'a str,
    pub(super) tokens: Vec<Token<'a>>,
}

pub(super) fn statements(source: &str) -> Result<Vec<Statement<'_>>, String> {
    let mut statements: Vec<Statement<'_>> = Vec::new();
    let (mut rest, mut on_new_line, mut brackets) = (source, true, 0);
    while let Some(c) = rest.chars().next() {
        if c.is_whitespace() {
            on_new_line |= c == '\n';
            rest = &rest[c.len_utf8()..];
        } else if c == '#' || rest.starts_with("//") {
            rest = &rest[first_line(rest).len()..];
        } else {
            let (token, after) = token(rest).ok_or_else(|| unreadable(first_line(rest)))?;
            let goes_on = !on_new_line || brackets > 0 || token == Token::Sign("|");
            brackets += i32::from("([".contains(c)) - i32::from(")]".contains(c));
            match statements.last_mut().filter(|_| goes_on) {
                Some(statement) => statement.tokens.push(token),
                None => statements.push(Statement {
                    line: first_line(rest),
                    tokens: vec![token],
                }),
            }
            (rest, on_new_line) = (after, false);
        }
    }
    Ok(statements)
}

pub(super) fn unreadable(line: &str) -> String {
    format!("`{line:.80}` is not in the part of Lark that is supported")
}

fn first_line(text: &str) -> &str {
    text.split('\n').next().unwrap_or(text)
}

fn token(text: &str) -> Option<(Token<'_>, &str)> {
    if text.starts_with(['"', '/']) {
        return literal(text).map(|(regex, rest)| (Token::Literal(regex), rest));
    }
    if let Some(sign) = SIGNS.into_iter().find(|sign| text.starts_with(sign)) {
        return Some((Token::Sign(sign), &text[sign.len()..]));
    }
    let rest = text.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || "_%".contains(c));
    let word = &text[..text.len() - rest.len()];
    (!word.is_empty()).then_some((Token::Word(word), rest))
}

fn literal(text: &str) -> Option<(String, &str)> {
    let (first, after) = quoted(text)?;
    let string = |quoted| Some(regex::escape(&serde_json::from_str::<String>(quoted).ok()?));
    if text.starts_with('/') {
        return Some(with_flags(&first[1..first.len() - 1], after));
    }
    let Some(range_end) = after.trim_start_matches(' ').strip_prefix("..") else {
        return Some(with_flags(&string(first)?, after));
    };
    let (last, after) = quoted(range_end.trim_start_matches(' '))?;
    Some((format!("[{}-{}]", string(first)?, string(last)?), after))
}

/// Splits after the quote or slash that closes the first.
fn quoted(text: &str) -> Option<(&str, &str)> {
    let quote = text.bytes().next().filter(|byte| b"\"/".contains(byte))?;
    let mut escaped = false;
    let length = text.bytes().skip(1).position(|byte| {
        let closes = byte == quote && !escaped;
        escaped = byte == b'\\' && !escaped;
        closes
    })?;
    Some(text.split_at(length + 2))
}

fn with_flags<'a>(regex: &str, after: &'a str) -> (String, &'a str) {
    let rest = after.trim_start_matches(['i', 'm', 's', 'u', 'x']);
    match &after[..after.len() - rest.len()] {
        "" => (regex.into(), rest),
        flags => (format!("(?{flags}){regex}"), rest),
    }
}
