//! The APIs' levels of reasoning effort, in the words of a template that knows only some.

use serde_json::{Map, Value};

use crate::Message;
use crate::rules::Trial;

const VARIABLE: &str = "reasoning_effort";
const LEVELS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// The places in `LEVELS` of those that the template takes.
pub(crate) struct Efforts(Vec<usize>);

impl Efforts {
    pub(crate) fn of(trial: &Trial<'_>) -> Self {
        let chat = [Message::new("user", "Hi")];
        let takes = |level: &usize| {
            let effort = (VARIABLE, LEVELS[*level].into());
            trial.render(&chat, Some(effort)).is_some()
        };
        Self((0..LEVELS.len()).filter(takes).collect())
    }

    /// Takes the nearest level, and the higher of two. A little reasoning is not rounded to none.
    pub(crate) fn translate(&self, variables: &mut Map<String, Value>) {
        let Some(effort) = variables.get_mut(VARIABLE) else {
            return;
        };
        let Some(asked) = LEVELS.iter().position(|level| effort == level) else {
            return;
        };
        let distance = |level: &&usize| (asked > 0 && **level == 0, level.abs_diff(asked));
        if let Some(nearest) = self.0.iter().rev().min_by_key(distance) {
            *effort = LEVELS[*nearest].into();
        }
    }
}
