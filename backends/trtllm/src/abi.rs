//! The mirror of `adapter/abi.h`, which documents each field and function.

use std::ffi::{c_char, c_void};
use std::marker::PhantomData;

pub(crate) const VERSION: u32 = 6;

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Slice<'a, T> {
    data: *const T,
    size: usize,
    borrow: PhantomData<&'a [T]>,
}

impl<'a, T> From<&'a [T]> for Slice<'a, T> {
    fn from(items: &'a [T]) -> Self {
        Self {
            data: items.as_ptr(),
            size: items.len(),
            borrow: PhantomData,
        }
    }
}

impl<'a> From<&'a str> for Slice<'a, u8> {
    fn from(text: &'a str) -> Self {
        text.as_bytes().into()
    }
}

impl<T> Default for Slice<'_, T> {
    fn default() -> Self {
        Self::from(&[][..])
    }
}

impl<'a, T> Slice<'a, T> {
    pub(crate) fn get(&self) -> &'a [T] {
        if self.size == 0 {
            return &[];
        }
        // SAFETY: a slice is made from a reference, or by the adapter for as long as `'a` says.
        unsafe { std::slice::from_raw_parts(self.data, self.size) }
    }
}

pub(crate) type Text<'a> = Slice<'a, u8>;
/// Signed in C++, where the adapter refuses a value that does not fit.
pub(crate) type Tokens<'a> = Slice<'a, u32>;
/// -1 in C++.
pub(crate) const END_OF_WORD: u32 = u32::MAX;

#[repr(C)]
pub(crate) struct Config<'a> {
    pub(crate) engine_folder: Text<'a>,
    pub(crate) vocab_size: u32,
    pub(crate) max_batch_size: u32,
    pub(crate) max_num_tokens: u32,
    pub(crate) kv_max_tokens: u32,
    pub(crate) kv_memory_fraction: f32,
    pub(crate) chunked_context: bool,
    pub(crate) block_reuse: bool,
    pub(crate) cuda_graphs: bool,
    pub(crate) attention_windows: Slice<'a, u32>,
    pub(crate) shared_folder: Text<'a>,
    pub(crate) vocabulary: Slice<'a, Text<'a>>,
    pub(crate) tokenizer_json: Text<'a>,
    pub(crate) eos_token_ids: Tokens<'a>,
    pub(crate) host_cache_bytes: u64,
    pub(crate) lora: LoraConfig,
}

#[repr(C)]
pub(crate) struct LoraConfig {
    pub(crate) max_loras: u32,
    pub(crate) max_rank: u32,
    pub(crate) modules: u32,
}

#[repr(C)]
pub(crate) struct Lora<'a> {
    pub(crate) id: u64,
    pub(crate) rows: Slice<'a, i32>,
    pub(crate) weights: Slice<'a, u8>,
    pub(crate) bfloat16: bool,
}

#[repr(C)]
pub(crate) struct Sampling {
    pub(crate) seed: u64,
    pub(crate) temperature: f32,
    pub(crate) top_k: u32,
    pub(crate) top_p: f32,
    pub(crate) min_p: f32,
    pub(crate) repetition_penalty: f32,
    pub(crate) frequency_penalty: f32,
    pub(crate) presence_penalty: f32,
    pub(crate) typical_p: f32,
}

#[repr(C)]
pub(crate) struct Bias {
    pub(crate) token: u32,
    pub(crate) bias: f32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Score {
    pub(crate) token: u32,
    pub(crate) logprob: f32,
}

#[repr(u8)]
pub(crate) enum Grammar {
    None,
    JsonSchema,
    Regex,
    Ebnf,
}

#[repr(C)]
pub(crate) struct Request<'a> {
    pub(crate) client_id: u64,
    pub(crate) tokens: Tokens<'a>,
    pub(crate) prompt_length: u32,
    pub(crate) max_new_tokens: u32,
    pub(crate) stop_tokens: Tokens<'a>,
    pub(crate) banned_tokens: Tokens<'a>,
    pub(crate) end_id: i32,
    pub(crate) min_new_tokens: u32,
    pub(crate) sampling: Sampling,
    pub(crate) logit_bias: Slice<'a, Bias>,
    pub(crate) allowed_tokens: Tokens<'a>,
    pub(crate) bad_words: Tokens<'a>,
    pub(crate) grammar: Text<'a>,
    pub(crate) grammar_kind: Grammar,
    pub(crate) logprobs: bool,
    pub(crate) prompt_logprobs: bool,
    pub(crate) top_n: u32,
    pub(crate) cache_salt: u64,
    pub(crate) lora_id: u64,
    pub(crate) priority: i64,
}

#[repr(u8)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(dead_code, reason = "the adapter makes these")]
pub(crate) enum Finish {
    #[default]
    NotFinished,
    EndId,
    StopToken,
    Length,
    Cancelled,
    Failed,
    ForwardFailed,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Progress {
    pub(crate) reused_blocks: u32,
    pub(crate) prefill_seconds: f32,
    pub(crate) drafted: u32,
    pub(crate) accepted: u32,
}

#[repr(C)]
pub(crate) struct Output<'a> {
    pub(crate) client_id: u64,
    pub(crate) tokens: Tokens<'a>,
    pub(crate) logprobs: Slice<'a, f32>,
    pub(crate) top: Slice<'a, Score>,
    pub(crate) prompt: Slice<'a, Score>,
    pub(crate) error: Text<'a>,
    pub(crate) progress: Progress,
    pub(crate) finish: Finish,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Stats {
    pub(crate) prefill_iterations: u32,
    pub(crate) decode_iterations: u32,
    pub(crate) kv_tokens_used: u64,
    pub(crate) kv_tokens_total: u64,
}

#[repr(C)]
#[derive(Default)]
pub(crate) struct Step<'a> {
    pub(crate) outputs: Slice<'a, Output<'a>>,
    pub(crate) stats: Stats,
}

// `abi.h` asserts the same sizes.
const _: () = assert!(size_of::<Config>() == 144 && size_of::<Request>() == 208);
const _: () = assert!(size_of::<Lora>() == 48);
const _: () = assert!(size_of::<Output>() == 112 && size_of::<Step>() == 40);

/// Null, or what went wrong.
pub(crate) type Status = *const c_char;
pub(crate) type Handle = *mut c_void;

pub(crate) type AbiVersion = unsafe extern "C" fn() -> u32;
pub(crate) type Create = unsafe extern "C" fn(&Config, &mut Handle) -> Status;
pub(crate) type LoadLora = unsafe extern "C" fn(Handle, &Lora) -> Status;
pub(crate) type UnloadLora = unsafe extern "C" fn(Handle, u64) -> Status;
pub(crate) type Enqueue = unsafe extern "C" fn(Handle, &Request, &mut u64) -> Status;
pub(crate) type Cancel = unsafe extern "C" fn(Handle, u64) -> Status;
pub(crate) type Await = unsafe extern "C" fn(Handle, u32, &mut Step) -> Status;
pub(crate) type Destroy = unsafe extern "C" fn(Handle) -> Status;
