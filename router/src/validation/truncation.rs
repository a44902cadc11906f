//! Cuts a prompt to the length that its request asks for.

use std::ops::Range;

use tgi_trtllm_bridge::{Limits, TokenId};

use crate::{Options, Side};

#[derive(Clone, Copy)]
pub(super) struct Truncation {
    kept: usize,
    side: Option<Side>,
}

impl Truncation {
    /// `most` is the length of the longest prompt.
    pub(super) fn new(options: &Options, limits: Limits, most: usize) -> Option<Self> {
        let answer = options.max_new_tokens.unwrap_or(0);
        let kept = match options.truncate? {
            u32::MAX if answer < limits.max_total_tokens => limits.max_total_tokens - answer,
            count => count,
        };
        Some(Self {
            kept: most.min(kept as usize),
            side: options.truncation_side,
        })
    }

    pub(super) fn keeps_start(self) -> bool {
        self.side == Some(Side::Right)
    }

    /// `added` counts the tokens that the tokenizer put before and after the text's own. Gives
    /// what was cut, if anything.
    pub(super) fn apply(
        self,
        ids: &mut Vec<TokenId>,
        added: impl FnOnce() -> (usize, usize),
    ) -> Option<Range<usize>> {
        let excess = ids.len().saturating_sub(self.kept);
        if excess == 0 {
            return None;
        }
        let spared = self.side.map(|_| added());
        let spared = spared.filter(|(before, after)| before + after <= self.kept);
        let (before, after) = spared.unwrap_or_default();
        let start = match self.keeps_start() {
            true => self.kept - after,
            false => before,
        };
        ids.drain(start..start + excess);
        Some(start..start + excess)
    }
}
