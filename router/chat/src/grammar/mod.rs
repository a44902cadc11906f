//! The grammar of a tool whose one argument is plain text. The model writes that text inside a
//! call, so the grammar becomes the argument's `pattern`, which every backend can enforce.

mod lark;
mod pattern;
mod tokens;

use regex::RegexBuilder;

use self::pattern::{MAX_BYTES, Pattern};
use crate::{ChatError, InputGrammar, Tool};

/// A grammar is compiled between two tokens, so a large one is left to the backend.
const MAX_COMPILED_BYTES: usize = 1 << 20;

pub(crate) fn to_patterns(tools: &mut [Tool]) -> Result<(), ChatError> {
    let mut room = MAX_BYTES;
    for Tool { name, grammar, .. } in tools {
        let mut pattern = Pattern::new(&mut room);
        let written = match grammar {
            Some(InputGrammar::Lark(source)) => lark::write(source, &mut pattern),
            Some(InputGrammar::Regex(source)) => pattern.push_regex(source),
            Some(InputGrammar::Pattern(_)) | None => continue,
        };
        written.map_err(|problem| {
            let message = format!("the grammar of tool {name:?} cannot be enforced: {problem}");
            ChatError::invalid("tools", message)
        })?;
        *grammar = Some(InputGrammar::Pattern(pattern.anchored()));
    }
    Ok(())
}

impl Tool {
    pub(crate) fn input_pattern(&self) -> Option<&str> {
        match &self.grammar {
            Some(InputGrammar::Pattern(pattern)) => Some(pattern),
            _ => None,
        }
    }
}

/// False also if the pattern is too large to tell.
pub(crate) fn surely_matches(pattern: &str, text: &str) -> bool {
    let regex = (RegexBuilder::new(pattern).size_limit(MAX_COMPILED_BYTES)).build();
    regex.is_ok_and(|regex| regex.is_match(text))
}
