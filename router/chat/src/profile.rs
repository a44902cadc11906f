//! What a template can print, and in which shapes it takes messages.

use serde_json::Value;

use crate::output::format::CallFormat;
use crate::output::reasoning::Reasoning;

pub(crate) const ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];

#[derive(Clone, Debug)]
pub(crate) struct Profile {
    pub(crate) knows_developer: bool,
    pub(crate) prints_system: bool,
    pub(crate) prints_tools: bool,
    pub(crate) prints_results: bool,
    /// How it takes earlier calls; `None` if it prints none.
    pub(crate) calls: Option<CallShape>,
    /// It refuses a message with two calls.
    pub(crate) one_call_a_turn: bool,
    pub(crate) format: CallFormat,
    pub(crate) reasoning: Option<Reasoning>,
    /// For each of `ROLES`.
    pub(crate) content: [ContentShape; 4],
    pub(crate) prints_images: [bool; 4],
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum ContentShape {
    #[default]
    Text,
    Parts,
    Either,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CallShape {
    pub(crate) arguments_as_text: bool,
    pub(crate) no_content: NoContent,
}

/// The `content` of a message that holds only calls.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum NoContent {
    #[default]
    Absent,
    Empty,
    Null,
}

impl NoContent {
    pub(crate) fn to_json(self) -> Option<Value> {
        match self {
            Self::Absent => None,
            Self::Empty => Some("".into()),
            Self::Null => Some(Value::Null),
        }
    }
}

impl Profile {
    pub(crate) fn content_shape(&self, role: &str) -> ContentShape {
        position_of(role).map_or_else(Default::default, |position| self.content[position])
    }

    pub(crate) fn prints_images_of(&self, role: &str) -> bool {
        position_of(role).is_some_and(|position| self.prints_images[position])
    }
}

fn position_of(role: &str) -> Option<usize> {
    let role = if role == "developer" { "system" } else { role };
    ROLES.iter().position(|known| *known == role)
}
