//! A finished conversation as training data: its text, and the parts that the assistant wrote.

use std::ops::Range;

use crate::jinja::GENERATION_VARIABLES;
use crate::{ChatError, ChatTemplates, Content, Conversation, Message};

/// Noncharacters, which are printed around each `{% generation %}` block to find it.
const MARKS: [char; 2] = ['\u{fdd0}', '\u{fdd1}'];
/// Put into a message, it shows where the template prints that message.
const PROBE: &str = "\u{fdd2}";

pub struct Transcript {
    /// What [`ChatTemplates::render`] gives with no generation prompt.
    pub text: String,
    /// Byte ranges of `text`: the template's `{% generation %}` blocks, or else each of the
    /// assistant's turns, from where the model would have been prompted through the token that
    /// ends it.
    pub assistant_spans: Vec<Range<usize>>,
}

impl ChatTemplates {
    /// `turn_ends` holds the text of each token that ends generation.
    pub fn transcript(
        &self,
        mut chat: Conversation,
        turn_ends: &[String],
    ) -> Result<Transcript, ChatError> {
        chat.add_generation_prompt = Some(false);
        chat.continue_final_message = Some(false);
        let text = self.render(chat.clone())?.text;

        let mut marking = chat.clone();
        for (name, mark) in GENERATION_VARIABLES.into_iter().zip(MARKS) {
            let mark = mark.to_string();
            marking.variables.insert(name.into(), mark.into());
        }
        let marked = self.render(marking)?.text;
        let assistant_spans = if marked == text {
            self.turns(chat, &text, turn_ends)?
        } else {
            generation_blocks(&marked, &text)?
        };
        Ok(Transcript {
            text,
            assistant_spans,
        })
    }

    /// Finds each turn by comparing `text` with what shorter and altered conversations render.
    fn turns(
        &self,
        mut chat: Conversation,
        text: &str,
        turn_ends: &[String],
    ) -> Result<Vec<Range<usize>>, ChatError> {
        let mut messages = std::mem::take(&mut chat.messages);
        // Adapting may split a turn or merge two. Adapting again, in `render`, changes nothing.
        if let Some(template) = self.select(!chat.tools.is_empty()) {
            messages = template.fit(messages, !chat.tools.is_empty());
        }
        let render = |messages: &[Message], prompted: bool| {
            let mut chat = chat.clone();
            (chat.messages, chat.add_generation_prompt) = (messages.to_vec(), Some(prompted));
            self.render(chat).map(|prompt| prompt.text)
        };
        let shared_if = |index: usize, content: String| {
            let mut altered = messages.clone();
            altered[index].content = Some(Content::Text(content));
            render(&altered, false).map(|other| shared_length(&other, text))
        };

        let mut spans = Vec::new();
        // A message that opens the conversation answers no prompt.
        let answers = messages.iter().enumerate().skip(1);
        for (index, message) in answers.filter(|(_, message)| message.role == "assistant") {
            let prompt = render(&messages[..index], true)?;
            let through = render(&messages[..=index], false)?;
            // A template may open a reasoning block in a prompt, and keep it only in the last turn.
            let start = shared_length(&prompt, text);
            let settled = shared_length(&prompt, &render(&messages[..index], false)?);
            let is_unchanged = text.starts_with(&through) || index + 1 == messages.len();
            let limit = match is_unchanged {
                true => through.trim_end().len(),
                false => shared_if(index + 1, PROBE.into())?,
            };
            let turn = text.get(start..limit).ok_or_else(not_found)?;
            let ends = turn_ends.iter();
            let ends = ends.filter_map(|end| Some(start + turn.find(end.as_str())? + end.len()));
            let stop = match (ends.min(), &message.content) {
                (Some(stop), _) => stop,
                (None, _) if is_unchanged => limit,
                // An earlier turn may close with a token that does not end generation.
                (None, Some(content)) if message.tool_calls.is_empty() => {
                    let end = shared_if(index, content.to_text("") + PROBE)?;
                    end + text[end..].chars().next().map_or(0, char::len_utf8)
                }
                (None, _) => return Err(not_found()),
            };
            if start < settled || stop > limit {
                return Err(not_found());
            }
            spans.push(start..stop);
        }
        Ok(spans)
    }
}

fn generation_blocks(marked: &str, text: &str) -> Result<Vec<Range<usize>>, ChatError> {
    let (mut plain, mut starts, mut spans) = (String::new(), Vec::new(), Vec::new());
    for letter in marked.chars() {
        match MARKS.iter().position(|mark| *mark == letter) {
            Some(0) => starts.push(plain.len()),
            Some(_) => spans.push(starts.pop().ok_or_else(not_found)?..plain.len()),
            None => plain.push(letter),
        }
    }
    (plain == text).then_some(spans).ok_or_else(not_found)
}

/// The bytes of the whole characters that both start with.
fn shared_length(one: &str, other: &str) -> usize {
    let pairs = one.chars().zip(other.chars());
    let shared = pairs.take_while(|(one, other)| one == other);
    shared.map(|(letter, _)| letter.len_utf8()).sum()
}

fn not_found() -> ChatError {
    ChatError::Template(
        "the chat template rewrites earlier turns, so the assistant's cannot be found: \
         give input_ids and loss_mask"
            .into(),
    )
}
