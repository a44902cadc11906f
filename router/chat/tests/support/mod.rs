//! An answer as a client sees it.

use serde_json::Value;
use tgi_trtllm_chat::{Delta, OutputParser};

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Answer {
    pub(crate) reasoning: String,
    pub(crate) content: String,
    pub(crate) calls: Vec<(String, String)>,
}

pub(crate) fn answer(reasoning: &str, content: &str, calls: &[(&str, &str)]) -> Answer {
    Answer {
        reasoning: reasoning.into(),
        content: content.into(),
        calls: calls
            .iter()
            .map(|&(name, text)| (name.into(), text.into()))
            .collect(),
    }
}

/// Joins the deltas as a client does, checking the promises that APIs rely on. A piece
/// that is a special token is skipped unless the parser asks for it, as in the router.
pub(crate) fn read<S: AsRef<str>>(
    mut parser: OutputParser,
    pieces: impl IntoIterator<Item = S>,
) -> Answer {
    let mut deltas = Vec::new();
    for piece in pieces {
        let mut text = piece.as_ref().to_owned();
        if !is_special(&text) || parser.is_marker(&text) {
            parser.push_up_to_answer(&mut text, false, &mut deltas);
            parser.push(&text, &mut deltas);
        }
    }
    parser.finish(&mut deltas);
    let mut answer = Answer::default();
    let mut in_call = false;
    for delta in &deltas {
        let (joined, text) = match delta {
            Delta::Content(text) => (&mut answer.content, text),
            Delta::Reasoning(text) => (&mut answer.reasoning, text),
            Delta::Arguments { index, text } => {
                assert!(in_call && index + 1 == answer.calls.len());
                (&mut answer.calls[*index].1, text)
            }
            Delta::ToolCall { index, name, .. } => {
                assert_eq!(*index, answer.calls.len());
                answer.calls.push((String::new(), String::new()));
                (&mut answer.calls[*index].0, name)
            }
        };
        assert!(!text.is_empty());
        joined.push_str(text);
        in_call = matches!(delta, Delta::ToolCall { .. } | Delta::Arguments { .. });
    }
    assert_eq!(parser.tool_calls(), answer.calls.len());
    for (_, arguments) in &answer.calls {
        let parsed = serde_json::from_str::<Value>(arguments);
        assert!(parsed.is_ok_and(|json| json.is_object()), "{arguments}");
    }
    answer
}

fn is_special(text: &str) -> bool {
    let marks = text.starts_with("<|") || text.ends_with("|>") || text.ends_with("｜>");
    marks && text.starts_with('<') && text.ends_with('>') && text.matches(['<', '>']).count() == 2
}

/// The text cut into special tokens, and pieces of `size` characters between them.
pub(crate) fn tokens(mut text: &str, size: usize) -> Vec<&str> {
    let mut pieces = Vec::new();
    while !text.is_empty() {
        let special = text.find('>').map(|end| end + 1);
        let special = special.filter(|&end| is_special(&text[..end]));
        let mut starts = text.char_indices().enumerate().skip(1);
        let plain = starts.find(|&(count, (_, c))| count == size || c == '<');
        let end = special.or(plain.map(|(_, (start, _))| start));
        let (piece, rest) = text.split_at(end.unwrap_or(text.len()));
        pieces.push(piece);
        text = rest;
    }
    pieces
}
