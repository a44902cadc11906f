//! Calls that are a name and then an object: Mistral's `NAME[ARGS]{..}` and its like.

use super::arguments::Arguments;
use super::deltas::Deltas;
use super::format::{Body, KIMI_ARGUMENTS, Syntax};
use super::name::{Name, Named};
use super::rules::Rules;
use super::step::Step;

/// More than the markers and the call id between a name and its arguments.
const MAX_GAP_BYTES: usize = 128;

#[derive(Clone, Debug)]
pub(super) struct NamedCall {
    /// `None` if a message's header named the tool.
    syntax: Option<&'static Syntax>,
    name: Name,
    place: Place,
}

#[derive(Clone, Debug)]
enum Place {
    Name(&'static Syntax),
    Gap(usize, String),
    Arguments(Box<Arguments>),
}

impl NamedCall {
    pub(super) fn new(syntax: &'static Syntax) -> Self {
        Self {
            syntax: Some(syntax),
            name: Name::default(),
            place: Place::Name(syntax),
        }
    }

    pub(super) fn of(tool: usize) -> Self {
        Self {
            syntax: None,
            name: Name::default(),
            place: Place::Gap(tool, String::new()),
        }
    }

    pub(super) fn feed(&mut self, c: char, rules: &Rules, out: &mut Deltas) -> Step {
        let keywords = (self.syntax).is_some_and(|syntax| syntax.body == Body::Keywords);
        match &mut self.place {
            Place::Name(syntax) => match self.name.feed(c, syntax, rules) {
                Named::More => return Step::More,
                Named::Unknown => return Step::Refused,
                Named::Tool(tool) => self.place = Place::Gap(tool, String::new()),
            },
            Place::Gap(tool, gap) if c == if keywords { '(' } else { '{' } => {
                out.start_call(&rules.tools[*tool], own_id(&self.name, gap));
                self.place = Place::Arguments(Arguments::new(*tool).into());
            }
            Place::Gap(tool, gap) => {
                gap.push(c);
                if rules.closers.iter().any(|closer| gap.ends_with(closer)) {
                    out.call_without_arguments(&rules.tools[*tool], own_id(&self.name, gap));
                    return Step::Done;
                }
                let first = gap.trim_start().chars().next();
                let is_layout = first.is_none_or(|first| "[<:`".contains(first));
                return match is_layout && gap.len() <= MAX_GAP_BYTES {
                    true => Step::More,
                    false => Step::Refused,
                };
            }
            Place::Arguments(arguments) => return arguments.feed(c, rules, out),
        }
        self.feed(c, rules, out)
    }

    pub(super) fn open_arguments(&mut self) -> Option<&mut Arguments> {
        match &mut self.place {
            Place::Arguments(arguments) => Some(arguments),
            _ => None,
        }
    }

    /// The model has ended its answer inside the call.
    pub(super) fn close(&mut self, rules: &Rules, out: &mut Deltas) {
        match &mut self.place {
            Place::Arguments(arguments) => arguments.close(rules, out),
            Place::Gap(tool, _) if self.syntax.is_none() => {
                out.call_without_arguments(&rules.tools[*tool], None);
            }
            _ => {}
        }
    }
}

/// Kimi's `functions.NAME:NUMBER`. Its template prints a call's id in place of the name, so the
/// model must get this one back.
fn own_id(name: &Name, gap: &str) -> Option<String> {
    let (number, _) = gap.split_once(KIMI_ARGUMENTS)?;
    Some(format!("{}{}", name.text, number.trim()))
}
