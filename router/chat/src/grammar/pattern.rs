//! Regular expressions in the syntax that all engines share: no flags, and no class such as `\w`
//! or `.`, whose members differ between them.

use regex_syntax::hir::{Class, ClassUnicode, Hir, HirKind, Look};

/// Of all the grammars of a request, as sent and as patterns. Rules that use each other twice
/// double a pattern with each line.
pub(super) const MAX_BYTES: usize = 256 << 10;

/// Says what is wrong with the grammar.
pub(super) type Written = Result<(), String>;

pub(super) struct Pattern<'a> {
    text: String,
    /// The bytes that the request may still read and write.
    room: &'a mut usize,
}

impl<'a> Pattern<'a> {
    pub(super) fn new(room: &'a mut usize) -> Self {
        let text = String::new();
        Self { text, room }
    }

    pub(super) fn anchored(self) -> String {
        format!("^(?:{})$", self.text)
    }

    pub(super) fn spend(&mut self, bytes: usize) -> Written {
        let too_large = || format!("written out, the grammars have over {MAX_BYTES} bytes");
        *self.room = self.room.checked_sub(bytes).ok_or_else(too_large)?;
        Ok(())
    }

    pub(super) fn push(&mut self, syntax: &str) -> Written {
        self.spend(syntax.len())?;
        self.text.push_str(syntax);
        Ok(())
    }

    /// Takes the syntax of Rust's `regex`.
    pub(super) fn push_regex(&mut self, source: &str) -> Written {
        self.spend(source.len())?;
        let hir = regex_syntax::parse(source).map_err(|error| {
            // The lines before the last repeat the expression.
            let error = error.to_string();
            let reason = error.rsplit("\nerror: ").next().unwrap_or_default();
            format!("in /{source:.80}/, {reason}")
        })?;
        self.push_hir(&hir, true, true)
    }

    /// The expression must match a whole text, so an anchor at its `start` or `end` says nothing.
    fn push_hir(&mut self, hir: &Hir, start: bool, end: bool) -> Written {
        match hir.kind() {
            HirKind::Empty => Ok(()),
            HirKind::Look(Look::Start) if start => Ok(()),
            HirKind::Look(Look::End) if end => Ok(()),
            HirKind::Look(_) => Err("it has a word boundary, or an anchor inside it".into()),
            HirKind::Literal(literal) => {
                (String::from_utf8_lossy(&literal.0).chars()).try_for_each(|c| self.push_char(c))
            }
            HirKind::Class(Class::Unicode(class)) => self.push_class(Some(class)),
            HirKind::Class(Class::Bytes(class)) => {
                self.push_class(class.to_unicode_class().as_ref())
            }
            HirKind::Capture(group) => self.push_hir(&group.sub, start, end),
            HirKind::Repetition(repetition) => {
                self.push("(?:")?;
                self.push_hir(&repetition.sub, false, false)?;
                self.push(")")?;
                self.push(&quantifier(repetition.min, repetition.max))
            }
            HirKind::Concat(parts) => parts.iter().enumerate().try_for_each(|(index, part)| {
                self.push_hir(part, start && index == 0, end && index + 1 == parts.len())
            }),
            HirKind::Alternation(options) => {
                for (index, option) in options.iter().enumerate() {
                    self.push(if index == 0 { "(?:" } else { "|" })?;
                    self.push_hir(option, start, end)?;
                }
                self.push(")")
            }
        }
    }

    fn push_class(&mut self, class: Option<&ClassUnicode>) -> Written {
        let class = class.filter(|class| !class.ranges().is_empty());
        let ranges = class.ok_or("it has a class with no members")?.ranges();
        self.push("[")?;
        for range in ranges {
            self.push_char(range.start())?;
            if range.end() > range.start() {
                self.push("-")?;
                self.push_char(range.end())?;
            }
        }
        self.push("]")
    }

    fn push_char(&mut self, c: char) -> Written {
        match c.is_ascii() && !c.is_ascii_alphanumeric() {
            true => self.push(&format!("\\x{:02x}", u32::from(c))),
            false => self.push(c.encode_utf8(&mut [0; 4])),
        }
    }
}

pub(super) fn quantifier(least: u32, most: Option<u32>) -> String {
    match (least, most) {
        (0, None) => "*".into(),
        (1, None) => "+".into(),
        (0, Some(1)) => "?".into(),
        (_, None) => format!("{{{least},}}"),
        (_, Some(most)) => format!("{{{least},{most}}}"),
    }
}
