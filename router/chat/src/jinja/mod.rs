//! minijinja, set up to render what transformers' Jinja2 renders.

mod dumps;
mod error;
mod python;

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{AutoEscape, Environment, Error, Value};
use serde_json::Map;

pub(crate) use dumps::dumps;

use self::error::{FUEL, explain, invalid, raise_exception};
use crate::{ChatError, Tool};

const NAME: &str = "template";
/// Where they are set, these are printed before and after each `{% generation %}` block.
pub(crate) const GENERATION_VARIABLES: [&str; 2] = ["_generation_start", "_generation_end"];

pub(crate) struct Jinja(Environment<'static>);

impl Jinja {
    pub(crate) fn compile(source: &str) -> Result<Self, Error> {
        let mut env = Environment::new();
        env.set_syntax(
            SyntaxConfig::builder()
                .trim_blocks(true)
                .lstrip_blocks(true)
                .build()?,
        );
        env.set_auto_escape_callback(|_| AutoEscape::None);
        // Debug information would copy the conversation into errors.
        env.set_debug(false);
        env.set_fuel(Some(FUEL));
        env.set_unknown_method_callback(python::call_method);
        env.set_formatter(|out, _, value| Ok(out.write_str(&python::str(value))?));
        env.add_filter("string", |value: &Value| python::str(value).into_owned());
        env.add_filter("trim", python::trim);
        env.add_filter("tojson", dumps::tojson);
        env.add_test("iterable", |value: &Value| {
            !value.is_none() && value.try_iter().is_ok()
        });
        env.add_test("sequence", |value: &Value| {
            use ValueKind::{Map, Seq, String, Undefined};
            matches!(value.kind(), Seq | String | Map | Undefined)
        });
        env.add_function("raise_exception", raise_exception);
        env.add_function("strftime_now", strftime_now);
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        env.add_template_owned(NAME, without_generation_tags(&source))?;
        Ok(Self(env))
    }

    pub(crate) fn render(
        &self,
        variables: &Map<String, serde_json::Value>,
        tools: &[Tool],
    ) -> Result<String, ChatError> {
        let tools =
            (!tools.is_empty()).then(|| Value::from_iter(tools.iter().map(Tool::definition)));
        let variables =
            (variables.iter()).map(|(name, value)| (name.as_str(), Serde(value).into()));
        let context = Value::from_pairs(variables.chain([("tools", Value::from(tools))]));
        self.0
            .get_template(NAME)
            .and_then(|template| template.render(context))
            .map_err(|error| ChatError::Template(explain(&error)))
    }
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| invalid(format!("strftime_now cannot read the format {format:?}")))?;
    Ok(text)
}

/// `{% generation %}` marks text for training. `with` has the same scope and prints the same.
fn without_generation_tags(source: &str) -> String {
    let pieces = source.split("{%").enumerate().map(|(position, piece)| {
        let tag = piece.split_once("%}").map_or("", |(tag, _)| tag);
        match tag.trim_matches(['-', '+']).trim() {
            name @ ("generation" | "endgeneration") if position > 0 => {
                let variable = GENERATION_VARIABLES[usize::from(name == "endgeneration")];
                let with = name.replace("generation", "with");
                // Two tags, so that the whitespace control of each side stays outermost.
                let tags = [&with, " %}{{ ", variable, " or '' }}{% ", &with].concat();
                piece.replacen(name, &tags, 1)
            }
            _ => piece.to_owned(),
        }
    });
    pieces.collect::<Vec<_>>().join("{%")
}
