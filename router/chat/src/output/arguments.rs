//! A call's arguments, when the model writes them as one object.

use super::deltas::Deltas;
use super::literal::Literal;
use super::rules::Rules;
use super::step::Step;

#[derive(Clone, Debug)]
pub(super) struct Arguments {
    tool: usize,
    literal: Literal,
    json: String,
}

impl Arguments {
    pub(super) fn new(tool: usize) -> Self {
        Self {
            tool,
            literal: Literal::default(),
            json: String::new(),
        }
    }

    /// The first character is the opening bracket.
    pub(super) fn feed(&mut self, c: char, rules: &Rules, out: &mut Deltas) -> Step {
        let schema = rules.tools[self.tool].schema();
        let step = self.literal.feed(c, schema, &mut self.json);
        out.arguments(&self.json);
        self.json.clear();
        if step == Step::Done {
            out.end_call(&rules.tools[self.tool]);
        }
        step
    }

    /// Reads as far as a character that may end the arguments, and returns the rest.
    pub(super) fn read<'a>(&mut self, text: &'a str, rules: &Rules, out: &mut Deltas) -> &'a str {
        let schema = rules.tools[self.tool].schema();
        let rest = self.literal.read(text, schema, &mut self.json);
        out.arguments(&self.json);
        self.json.clear();
        rest
    }

    /// Supplies whatever the model left open.
    pub(super) fn close(&mut self, rules: &Rules, out: &mut Deltas) {
        let tool = &rules.tools[self.tool];
        self.literal.close(tool.schema(), &mut self.json);
        out.arguments(&std::mem::take(&mut self.json));
        out.end_call(tool);
    }
}
