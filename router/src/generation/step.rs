//! What a generation yields.

use std::borrow::Cow;

use tgi_trtllm_bridge::TokenId;
use tgi_trtllm_chat::Delta;

use crate::telemetry::Timings;

/// What JSON, which has no infinity, says for an impossible token. OpenAI uses the same.
pub(crate) const LEAST_LOGPROB: f32 = -9999.0;

/// One token of one choice.
#[derive(Clone, Debug, Default)]
pub struct Step {
    /// The prompt's position times the samples of each, plus the sample's.
    pub choice: usize,
    /// On a choice's first step.
    pub prefill: Option<Box<Prefill>>,
    /// Missing only from a last step that has no token to bring.
    pub token: Option<Token>,
    /// What may now be shown. Text that could be the start of a stop string or of a tool call
    /// comes with a later token.
    pub deltas: Vec<Delta>,
    /// On a choice's last step.
    pub end: Option<Box<End>>,
}

impl Step {
    /// The answer's text in this step, without reasoning or tool calls.
    pub fn content(&self) -> Cow<'_, str> {
        let mut content = Cow::from("");
        for delta in &self.deltas {
            if let Delta::Content(text) = delta {
                content += text.as_str();
            }
        }
        content
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Prefill {
    pub cached_tokens: u32,
    /// The prompt, if its log probabilities were asked for. The first token has none.
    pub tokens: Vec<Token>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Token {
    pub id: TokenId,
    /// The characters that this token completes. Where the stop string stays in the answer, the
    /// token that ends it is cut there too.
    pub text: String,
    /// Its text is not part of the answer: EOS, or a special token that was skipped.
    pub hidden: bool,
    pub reasoning: bool,
    /// Always finite.
    pub logprob: Option<f32>,
    /// The likeliest tokens at this position, likeliest first.
    pub top: Vec<(TokenId, f32)>,
}

impl Token {
    /// What the token adds to the text, before stop strings are cut and tool calls parsed.
    pub fn shown_text(&self) -> &str {
        if self.hidden { "" } else { &self.text }
    }
}

impl From<tgi_trtllm_bridge::Token> for Token {
    fn from(mut token: tgi_trtllm_bridge::Token) -> Self {
        // Unlike `clamp`, this also turns NaN into a number.
        let finite = |logprob: f32| f32::min(logprob.max(LEAST_LOGPROB), 0.0);
        for (_, logprob) in &mut token.top {
            *logprob = finite(*logprob);
        }
        Self {
            id: token.id,
            logprob: token.logprob.map(finite),
            top: token.top,
            ..Self::default()
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct End {
    pub finish: Finish,
    /// The answer holds a tool call and was not cut short.
    pub calls_tools: bool,
    /// No further token was allowed, whether or not the last one was a stop as well.
    pub(crate) at_limit: bool,
    pub generated_tokens: u32,
    /// The seed that gives this choice again; `None` if it was greedy.
    pub seed: Option<u64>,
    pub(crate) timings: Timings,
}

/// Why a choice ended. On the last token allowed, a stop wins over the length.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Finish {
    #[default]
    Length,
    Eos,
    /// One of the request's own `stop_token_ids`.
    StopToken(TokenId),
    StopString(String),
}

impl Finish {
    /// TGI's word for it, which is also the label in metrics and logs.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Length => "length",
            Self::Eos => "eos_token",
            Self::StopToken(_) | Self::StopString(_) => "stop_sequence",
        }
    }
}

/// Token counts. A prompt counts once, however many samples it has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt_tokens: u32,
    pub cached_tokens: u32,
    /// EOS and the tokens of a stop string included.
    pub generated_tokens: u32,
    pub reasoning_tokens: u32,
}
