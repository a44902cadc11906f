//! How much the Executor is given at a time.
//!
//! It cannot drop a request before it has started on it, so the queue stays on our side. The
//! Executor gets what it can run, and just enough more that it never waits for us.

use rustc_hash::FxHashMap;
use tgi_trtllm_bridge::AdapterId;

use crate::Config;

pub(crate) struct Window {
    max_requests: usize,
    max_unread_tokens: u64,
    requests: usize,
    /// Requests that have produced nothing yet, and the length of their prompts.
    unread_requests: usize,
    unread_tokens: u64,
    /// The Executor fails a request for whose LoRA adapter its cache has no room.
    max_loras: usize,
    requests_by_lora: FxHashMap<AdapterId, usize>,
}

impl Window {
    pub(crate) fn new(config: &Config) -> Self {
        let stages = config.pipeline_stages.max(1);
        let running = config.max_batch_size as usize * stages as usize;
        Self {
            // Spare requests let the Executor refill a batch slot in the pass that frees it.
            max_requests: running + running.div_ceil(8),
            // When the KV cache fills before the batch, this limit keeps the rest in our queue.
            max_unread_tokens: u64::from(config.max_num_tokens) * u64::from(stages + 1),
            requests: 0,
            unread_requests: 0,
            unread_tokens: 0,
            max_loras: config
                .lora
                .map_or(usize::MAX, |lora| lora.max_loras as usize),
            requests_by_lora: FxHashMap::default(),
        }
    }

    pub(crate) fn is_open(&self) -> bool {
        // The next prompt may share a forward pass with a long prompt's last chunk.
        let wants_prompts = self.unread_requests < 2 || self.unread_tokens < self.max_unread_tokens;
        self.requests < self.max_requests && wants_prompts
    }

    pub(crate) fn takes(&self, lora: AdapterId) -> bool {
        let loras = &self.requests_by_lora;
        lora == 0 || loras.len() < self.max_loras || loras.contains_key(&lora)
    }

    pub(crate) fn enter(&mut self, prompt_length: u32, lora: AdapterId) {
        if lora != 0 {
            *self.requests_by_lora.entry(lora).or_default() += 1;
        }
        self.requests += 1;
        self.unread_requests += 1;
        self.unread_tokens += u64::from(prompt_length);
    }

    /// At a request's first output, of whatever kind.
    pub(crate) fn read(&mut self, prompt_length: u32) {
        self.unread_requests -= 1;
        self.unread_tokens -= u64::from(prompt_length);
    }

    pub(crate) fn leave(&mut self, lora: AdapterId) {
        self.requests -= 1;
        if let Some(count) = self.requests_by_lora.get_mut(&lora) {
            *count -= 1;
            if *count == 0 {
                self.requests_by_lora.remove(&lora);
            }
        }
    }

    pub(crate) fn unread(&self) -> usize {
        self.unread_requests
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admitted(max_batch_size: u32, pipeline_stages: u32, prompt_length: u32) -> usize {
        let mut window = Window::new(&Config {
            max_batch_size,
            pipeline_stages,
            max_num_tokens: 1000,
            ..Config::default()
        });
        while window.is_open() {
            window.enter(prompt_length, 0);
        }
        window.unread()
    }

    #[test]
    fn short_prompts_fill_every_stage_and_an_eighth_more() {
        assert_eq!(admitted(1, 1, 1), 2);
        assert_eq!(admitted(64, 1, 1), 72);
        assert_eq!(admitted(64, 2, 1), 144);
    }

    #[test]
    fn long_prompts_are_admitted_two_passes_ahead() {
        assert_eq!(admitted(64, 1, 500), 4);
        assert_eq!(admitted(64, 1, 100_000), 2);
    }
}
