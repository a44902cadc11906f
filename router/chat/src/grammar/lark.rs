//! A Lark grammar as one regular expression: each rule is written out wherever it is used.

use std::collections::HashMap;

use super::pattern::{Pattern, Written, quantifier};
use super::tokens::Token::{self, Literal, Sign, Word};
use super::tokens::{Statement, statements, unreadable};

/// Of rules inside rules. `regex` takes 250 levels, and each rule is several.
const MAX_DEPTH: usize = 48;

/// What `%import common` offers.
const COMMON: [(&str, &str); 24] = [
    ("DIGIT", "[0-9]"),
    ("HEXDIGIT", "[0-9a-fA-F]"),
    ("INT", "[0-9]+"),
    ("SIGNED_INT", "[+-]?[0-9]+"),
    ("DECIMAL", r"[0-9]+\.[0-9]*|\.[0-9]+"),
    (
        "FLOAT",
        r"[0-9]+[eE][+-]?[0-9]+|([0-9]+\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?",
    ),
    (
        "SIGNED_FLOAT",
        r"[+-]?([0-9]+[eE][+-]?[0-9]+|([0-9]+\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?)",
    ),
    ("NUMBER", r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"),
    (
        "SIGNED_NUMBER",
        r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?",
    ),
    ("ESCAPED_STRING", r#""([^"\\\n]|\\.)*""#),
    ("LCASE_LETTER", "[a-z]"),
    ("UCASE_LETTER", "[A-Z]"),
    ("LETTER", "[a-zA-Z]"),
    ("WORD", "[a-zA-Z]+"),
    ("CNAME", "[_a-zA-Z][_a-zA-Z0-9]*"),
    ("WS_INLINE", r"[ \t]+"),
    ("WS", r"[ \t\f\r\n]+"),
    ("CR", r"\r"),
    ("LF", r"\n"),
    ("NEWLINE", r"(\r?\n)+"),
    ("SH_COMMENT", "#.*"),
    ("CPP_COMMENT", "//.*"),
    ("SQL_COMMENT", "--.*"),
    ("C_COMMENT", r"/\*([^*]|\*+[^*/])*\*+/"),
];

enum Piece<'a> {
    /// Brackets, bars and quantifiers.
    Syntax(String),
    Regex(&'a str),
    Name(&'a str),
}

#[derive(Default)]
struct Grammar<'a> {
    /// Terminals too.
    rules: HashMap<&'a str, Vec<Piece<'a>>>,
    /// What `%ignore` allows between terminals, as alternatives.
    ignored: Vec<Piece<'a>>,
}

pub(super) fn write(source: &str, out: &mut Pattern<'_>) -> Written {
    out.spend(source.len())?;
    let (statements, mut grammar) = (statements(source)?, Grammar::default());
    for Statement { line, tokens } in &statements {
        grammar.add(tokens).ok_or_else(|| unreadable(line))?;
    }
    grammar.write_rule("start", true, &mut Vec::new(), out)?;
    grammar.write_ignored(out)
}

impl<'a> Grammar<'a> {
    fn add(&mut self, tokens: &'a [Token<'a>]) -> Option<()> {
        match tokens {
            [Word("%ignore"), body @ ..] => {
                if !self.ignored.is_empty() {
                    self.ignored.push(Piece::Syntax("|".into()));
                }
                self.ignored.extend(pieces(body)?);
                Some(())
            }
            [Word("%import"), Word("common"), what @ ..] => match what {
                [Sign("."), Word(name)] => self.import(name, name),
                [Sign("."), Word(name), Sign("->"), Word(alias)] => self.import(name, alias),
                [Sign("("), names @ .., Sign(")")] => {
                    names.iter().try_for_each(|name| match name {
                        Word(name) => self.import(name, name),
                        other => (*other == Sign(",")).then_some(()),
                    })
                }
                _ => None,
            },
            // These marks and a priority shape the tree, not the language.
            [Sign("?" | "!"), rule @ ..] if !matches!(rule, [Sign(_), Sign(_), ..]) => {
                self.add(rule)
            }
            [Word(name), Sign(":"), body @ ..]
            | [Word(name), Sign("."), Word(_), Sign(":"), body @ ..] => {
                let earlier = self.rules.insert(name, pieces(body)?);
                earlier.is_none().then_some(())
            }
            _ => None,
        }
    }

    fn import(&mut self, name: &str, alias: &'a str) -> Option<()> {
        let (_, regex) = COMMON.iter().find(|(known, _)| *known == name)?;
        self.rules.insert(alias, vec![Piece::Regex(regex)]);
        Some(())
    }

    /// `outer` names the rules that this one is inside. Nothing is ignored inside a terminal.
    fn write_rule(
        &self,
        name: &'a str,
        ignores: bool,
        outer: &mut Vec<&'a str>,
        out: &mut Pattern<'_>,
    ) -> Written {
        let missing = || format!("it does not define `{name:.80}`");
        let pieces = self.rules.get(name).ok_or_else(missing)?;
        if outer.contains(&name) {
            let cure = "repeat with `*` or `+`, and write out each level of nesting";
            return Err(format!("`{name:.80}` is recursive; {cure}"));
        }
        if outer.len() == MAX_DEPTH {
            return Err(format!("its rules are nested over {MAX_DEPTH} deep"));
        }
        let is_terminal = name.contains(char::is_uppercase);
        if ignores && is_terminal {
            self.write_ignored(out)?;
        }
        outer.push(name);
        self.write_pieces(pieces, ignores && !is_terminal, outer, out)?;
        outer.pop();
        Ok(())
    }

    fn write_pieces(
        &self,
        pieces: &[Piece<'a>],
        ignores: bool,
        outer: &mut Vec<&'a str>,
        out: &mut Pattern<'_>,
    ) -> Written {
        out.push("(?:")?;
        for piece in pieces {
            match piece {
                Piece::Syntax(syntax) => out.push(syntax)?,
                Piece::Name(name) => self.write_rule(name, ignores, outer, out)?,
                Piece::Regex(regex) => {
                    if ignores {
                        self.write_ignored(out)?;
                    }
                    out.push_regex(regex)?;
                }
            }
        }
        out.push(")")
    }

    fn write_ignored(&self, out: &mut Pattern<'_>) -> Written {
        if self.ignored.is_empty() {
            return Ok(());
        }
        self.write_pieces(&self.ignored, false, &mut Vec::new(), out)?;
        out.push("*")
    }
}

/// A rule's body. Each item is a group, so that a quantifier can follow it.
fn pieces<'a>(mut tokens: &'a [Token<'a>]) -> Option<Vec<Piece<'a>>> {
    let syntax = |text: &str| Piece::Syntax(text.into());
    let (mut pieces, mut open, mut follows_item) = (Vec::new(), Vec::new(), false);
    while let Some((token, mut rest)) = tokens.split_first() {
        match token {
            Literal(regex) => pieces.extend([syntax("(?:"), Piece::Regex(regex), syntax(")")]),
            Word(name) => pieces.extend([syntax("(?:"), Piece::Name(name), syntax(")")]),
            Sign("|") => pieces.push(syntax("|")),
            Sign(bracket @ ("(" | "[")) => {
                open.push(*bracket);
                pieces.push(syntax("(?:"));
            }
            Sign(")") if open.pop()? == "(" => pieces.push(syntax(")")),
            Sign("]") if open.pop()? == "[" => pieces.push(syntax("|)")),
            // An alias names a branch of the tree.
            Sign("->") => rest = rest.get(1..)?,
            Sign(_) if follows_item => {
                let (least, most);
                (least, most, rest) = repetition(tokens)?;
                pieces.push(Piece::Syntax(quantifier(least, most)));
            }
            Sign(_) => return None,
        }
        follows_item = matches!(token, Literal(_) | Word(_) | Sign(")" | "]"));
        tokens = rest;
    }
    open.is_empty().then_some(pieces)
}

/// The least and the most times, and the tokens after them.
fn repetition<'a>(tokens: &'a [Token<'a>]) -> Option<(u32, Option<u32>, &'a [Token<'a>])> {
    let (least, most, rest) = match tokens {
        [Sign("?"), rest @ ..] => ("0", Some("1"), rest),
        [Sign("*"), rest @ ..] => ("0", None, rest),
        [Sign("+"), rest @ ..] => ("1", None, rest),
        [Sign("~"), Word(least), Sign(".."), Word(most), rest @ ..]
        | [
            Sign("{"),
            Word(least),
            Sign(","),
            Word(most),
            Sign("}"),
            rest @ ..,
        ] => (*least, Some(*most), rest),
        [Sign("~"), Word(count), rest @ ..] | [Sign("{"), Word(count), Sign("}"), rest @ ..] => {
            (*count, Some(*count), rest)
        }
        [Sign("{"), Word(least), Sign(","), Sign("}"), rest @ ..] => (*least, None, rest),
        _ => return None,
    };
    let (least, most) = (least.parse().ok()?, most.map(str::parse).transpose().ok()?);
    most.is_none_or(|most| least <= most)
        .then_some((least, most, rest))
}
