//! The name at the start of a call. Only a declared tool can be called, so anything else is known
//! to be prose at its first wrong letter.

use super::format::Syntax;
use super::rules::Rules;

#[derive(Clone, Debug, Default)]
pub(super) struct Name {
    /// With what the syntax puts before it.
    pub(super) text: String,
}

pub(super) enum Named {
    More,
    /// The name ended before this character.
    Tool(usize),
    Unknown,
}

impl Name {
    pub(super) fn feed(&mut self, c: char, syntax: &Syntax, rules: &Rules) -> Named {
        self.text.push(c);
        let in_prefix = |prefix: &&str| prefix.starts_with(&self.text);
        if syntax.before_name.iter().any(in_prefix)
            || self
                .readings(syntax)
                .any(|name| rules.has_tool_starting_with(name))
        {
            return Named::More;
        }
        self.text.pop();
        let tool = self
            .readings(syntax)
            .find_map(|name| rules.tool_named(name));
        match tool {
            Some(tool) if !c.is_alphanumeric() && !matches!(c, '_' | '-' | '.') => {
                Named::Tool(tool)
            }
            _ => Named::Unknown,
        }
    }

    fn readings(&self, syntax: &Syntax) -> impl Iterator<Item = &str> {
        let names = (syntax.before_name.iter()).filter_map(|prefix| self.text.strip_prefix(prefix));
        names.map(|name| name.strip_prefix(' ').unwrap_or(name))
    }
}
