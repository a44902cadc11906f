//! An answer as a list of blocks, which is how Anthropic's API and the Responses API give it.

use futures_util::StreamExt;
use tgi_trtllm_chat::Delta;

use crate::{End, Error, Generation, Step};

pub(super) struct Block {
    pub(super) kind: BlockKind,
    /// For a call, the JSON text of its arguments.
    pub(super) text: String,
}

#[derive(PartialEq)]
pub(super) enum BlockKind {
    Text,
    Reasoning,
    Call { id: String, name: String },
}

/// What happens to a block. One closes before the next opens.
#[derive(Clone, Copy)]
pub(super) enum Change<'a> {
    Open,
    Grow(&'a str),
    Close,
}

#[derive(Default)]
pub(super) struct Blocks {
    /// Never empty once the answer has ended.
    pub(super) list: Vec<Block>,
    pub(super) end: End,
}

impl Blocks {
    pub(super) async fn collect(generation: &mut Generation) -> Result<Self, Error> {
        let mut blocks = Self::default();
        while let Some(step) = generation.next().await {
            blocks.add(step?, |_, _, _| {});
        }
        Ok(blocks)
    }

    /// Tells `changed` of each change, with the block's position. The last block stays open.
    pub(super) fn add(&mut self, step: Step, mut changed: impl FnMut(usize, &Block, Change<'_>)) {
        for delta in step.deltas {
            let (kind, text) = match delta {
                Delta::Content(text) => (Some(BlockKind::Text), text),
                Delta::Reasoning(text) => (Some(BlockKind::Reasoning), text),
                Delta::ToolCall { id, name, .. } => {
                    (Some(BlockKind::Call { id, name }), String::new())
                }
                Delta::Arguments { text, .. } => (None, text),
            };
            let open = self.list.last().map(|block| &block.kind);
            if let Some(kind) = kind.filter(|kind| Some(kind) != open) {
                self.open(kind, &mut changed);
            }
            if let Some(index) = self.list.len().checked_sub(1)
                && !text.is_empty()
            {
                self.list[index].text.push_str(&text);
                changed(index, &self.list[index], Change::Grow(&text));
            }
        }
        if let Some(end) = step.end {
            self.end = *end;
            // Clients read the first block without looking whether there is one.
            if self.list.is_empty() {
                self.open(BlockKind::Text, &mut changed);
            }
        }
    }

    pub(super) fn last(&self) -> Option<(usize, &Block)> {
        self.list.iter().enumerate().next_back()
    }

    fn open(&mut self, kind: BlockKind, changed: &mut impl FnMut(usize, &Block, Change<'_>)) {
        if let Some((index, block)) = self.last() {
            changed(index, block, Change::Close);
        }
        let block = Block {
            kind,
            text: String::new(),
        };
        changed(self.list.len(), &block, Change::Open);
        self.list.push(block);
    }
}
