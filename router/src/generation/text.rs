//! One sequence's tokens to its text: decoding, then reasoning, stop strings and tool calls.

use std::sync::Arc;

use tgi_trtllm_bridge::{Request, TokenId};
use tgi_trtllm_chat::{Delta, OutputParser};

use super::{Finish, Token};
use crate::Model;
use crate::request::TextRules;
use crate::stop_strings::StopMatcher;
use crate::tokenizer::Decoder;

pub(super) struct TextReader {
    pub(super) model: Arc<Model>,
    pub(super) rules: TextRules,
    pub(super) generated: u32,
    /// The model is reasoning, and its answer must come from a grammar that does not apply yet.
    pub(super) awaits_grammar: bool,
    min_new_tokens: u32,
    max_new_tokens: u32,
    stop_token_ids: Vec<TokenId>,
    decoder: Decoder,
    stops: StopMatcher,
    parser: Option<OutputParser>,
}

impl TextReader {
    pub(super) fn new(
        model: Arc<Model>,
        request: &Request,
        rules: TextRules,
        parser: Option<OutputParser>,
    ) -> Self {
        let tokenizer = &model.tokenizer;
        let shown = |id| rules.keep_special_tokens || !tokenizer.is_special(id);
        let context = if rules.starts_answer {
            &[]
        } else {
            &request.prompt[..]
        };
        Self {
            decoder: Decoder::new(tokenizer, context, shown),
            stops: StopMatcher::new(rules.stop.clone(), rules.keep_stop),
            generated: 0,
            awaits_grammar: false,
            min_new_tokens: request.min_new_tokens,
            max_new_tokens: request.max_new_tokens,
            stop_token_ids: request.stop_token_ids.clone(),
            model,
            rules,
            parser,
        }
    }

    /// Fills in the token's text, adds what may be shown to `deltas`, and says whether the
    /// sequence ends here. `last` is set if the backend ended it.
    pub(super) fn push(
        &mut self,
        token: &mut Token,
        last: Option<Finish>,
        deltas: &mut Vec<Delta>,
    ) -> Option<Finish> {
        self.generated += 1;
        let skipped = self.is_skipped(token.id);
        let stop = self.stop_at(token.id, skipped);
        let dropped = |stop: &Finish| *stop == Finish::Eos || !self.rules.keep_stop;
        token.hidden = skipped || stop.as_ref().is_some_and(dropped);
        let full = self.is_full().then_some(Finish::Length);
        let finish = stop.or(last).or(full);

        let tokenizer = &self.model.tokenizer;
        let mut text = String::new();
        if !token.hidden {
            self.decoder.push(tokenizer, token.id, &mut text);
        }
        if finish.is_some() {
            self.decoder.finish(tokenizer, &mut text);
        }
        token.text = match token.hidden {
            true => tokenizer.text(token.id).into(),
            false => text.clone(),
        };

        self.take_reasoning(&mut text, finish.is_some(), deltas);
        let bytes = text.len();
        let matched = self.stops.push(&mut text, self.may_stop());
        if self.rules.keep_stop && !token.hidden {
            let after_stop = bytes - text.len();
            token
                .text
                .truncate(token.text.len().saturating_sub(after_stop));
        }
        let finish = matched.map(Finish::StopString).or(finish);
        token.reasoning = self.release(text, finish.as_ref(), deltas);
        finish
    }

    /// Ends a sequence whose last update brought no token.
    pub(super) fn finish(&mut self, finish: Finish, deltas: &mut Vec<Delta>) -> Finish {
        let mut text = String::new();
        self.decoder.finish(&self.model.tokenizer, &mut text);
        self.take_reasoning(&mut text, true, deltas);
        let matched = self.stops.push(&mut text, self.may_stop());
        let finish = matched.map_or(finish, Finish::StopString);
        self.release(text, Some(&finish), deltas);
        finish
    }

    pub(super) fn is_reading_call(&self) -> bool {
        self.parser
            .as_ref()
            .is_some_and(OutputParser::is_reading_call)
    }

    pub(super) fn has_rejected_call(&self) -> bool {
        self.parser
            .as_ref()
            .is_some_and(OutputParser::has_rejected_call)
    }

    pub(super) fn expect_constrained_call(&mut self) {
        self.stops.restart();
        self.decoder = Decoder::new(&self.model.tokenizer, &[], |_| true);
        if let Some(parser) = &mut self.parser {
            parser.expect_constrained_call();
        }
    }

    /// Whether the answer has tool calls, and `finish` cut none of them short.
    pub(super) fn called_tools(&self, finish: &Finish) -> bool {
        let parser = self.parser.as_ref();
        let calling = parser.filter(|parser| parser.tool_calls() > 0);
        calling.is_some_and(|parser| match finish {
            Finish::Length => false,
            Finish::Eos => true,
            Finish::StopToken(_) | Finish::StopString(_) => !parser.ended_in_call(),
        })
    }

    /// A grammar's answer starts after `written` more tokens, in which no stop string counts.
    pub(super) fn start_answer(&mut self, written: usize) {
        if std::mem::take(&mut self.awaits_grammar) {
            self.min_new_tokens = self.generated + written as u32;
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.generated >= self.max_new_tokens
    }

    fn may_stop(&self) -> bool {
        self.generated > self.min_new_tokens && !self.awaits_grammar
    }

    /// A special token that marks a tool call or reasoning must reach the parser.
    fn is_skipped(&self, id: TokenId) -> bool {
        let tokenizer = &self.model.tokenizer;
        let is_marker = |parser: &OutputParser| parser.is_marker(&tokenizer.text(id));
        tokenizer.is_special(id)
            && !self.rules.keep_special_tokens
            && !self.parser.as_ref().is_some_and(is_marker)
    }

    fn stop_at(&self, id: TokenId, skipped: bool) -> Option<Finish> {
        if !self.may_stop() {
            return None;
        }
        if self.stop_token_ids.contains(&id) {
            let is_eos = self.model.config.eos_token_ids.contains(&id);
            return Some(match is_eos {
                true => Finish::Eos,
                false => Finish::StopToken(id),
            });
        }
        // Clients name special tokens as stop strings, though the text will never hold them.
        let bytes = skipped.then(|| self.model.tokenizer.bytes(id))?;
        Some(Finish::StopString(self.rules.stop.find(bytes)?.into()))
    }

    /// Stop strings apply only to the answer, so the parser gets what comes before that directly.
    fn take_reasoning(&mut self, text: &mut String, last: bool, deltas: &mut Vec<Delta>) {
        if let Some(parser) = self
            .parser
            .as_mut()
            .filter(|parser| parser.precedes_answer())
        {
            text.insert_str(0, &self.stops.restart());
            parser.push_up_to_answer(text, last, deltas);
        }
        if self.awaits_grammar {
            // A token may run past the closing marker, and no grammar has checked that part.
            text.clear();
        }
    }

    /// Returns whether the text belongs to the model's reasoning.
    fn release(
        &mut self,
        mut text: String,
        finish: Option<&Finish>,
        deltas: &mut Vec<Delta>,
    ) -> bool {
        if finish.is_some() {
            self.stops.finish(&mut text);
        }
        let Some(parser) = &mut self.parser else {
            if !text.is_empty() {
                deltas.push(Delta::Content(text));
            }
            return false;
        };
        parser.push(&text, deltas);
        let reasoning = parser.is_reasoning();
        match finish {
            Some(Finish::Eos) => parser.finish(deltas),
            Some(_) => parser.cut(deltas),
            None => {}
        }
        reasoning
    }
}
