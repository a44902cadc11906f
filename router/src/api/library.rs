//! The Python library's requests and results. A request has the fields of a chat request, so the
//! two cannot drift apart; a result is plain data, with token ids.

use std::sync::Arc;

use futures_util::StreamExt;
use serde::{Serialize, Serializer};
use tgi_trtllm_bridge::TokenId;
use tgi_trtllm_chat::Delta;

use super::body;
use super::openai::{ChatRequest, finish_reason};
use crate::{Answer, Choice, End, Error, Finish, Generator, Input, Logprobs, Prompt, RawPrompt};
use crate::{Step, Token, Tokenizer};

pub struct Request {
    /// A chat request, as JSON.
    pub body: String,
    /// Takes the place of the body's messages.
    pub prompt: Option<RawPrompt>,
    pub prompt_logprobs: bool,
}

impl Request {
    async fn into_prompt(self) -> Result<Prompt, Error> {
        let mut request: ChatRequest = body::parse(self.body.into()).await?;
        let mut options = request.take_options()?;
        options.prompt_logprobs = self.prompt_logprobs;
        let (input, input_name) = match self.prompt {
            Some(prompt) => (Input::Prompts(vec![prompt]), "prompt"),
            None => (Input::Chat(request.take_conversation()?.into()), "messages"),
        };
        let field_names = vec![
            ("input", input_name),
            ("grammar", "structured_outputs"),
            ("top_n", "logprobs"),
            ("truncate", "truncate_prompt_tokens"),
        ];
        Ok(Prompt {
            input,
            options,
            field_names,
        })
    }

    pub(crate) async fn answer(self, generator: &Generator) -> Result<Whole, Error> {
        let is_chat = self.prompt.is_none();
        let prompt = self.into_prompt().await?;
        let wanted = Wanted::by(&prompt);
        let answer = generator.answer(prompt).await?;
        let tokenizer = is_chat.then(|| generator.model().tokenizer());
        Ok(Whole::new(answer, wanted, tokenizer))
    }

    pub(crate) async fn stream(
        self,
        generator: &Generator,
        mut send: impl FnMut(Chunk),
    ) -> Result<(), Error> {
        let prompt = self.into_prompt().await?;
        let wanted = Wanted::by(&prompt);
        let mut generation = generator.stream(prompt).await?;
        while let Some(step) = generation.next().await {
            send(Chunk::new(step?, wanted));
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
struct Wanted {
    logprobs: bool,
    top_logprobs: bool,
    prompt_logprobs: bool,
}

impl Wanted {
    fn by(Prompt { options, .. }: &Prompt) -> Self {
        Self {
            logprobs: options.logprobs == Logprobs::Required,
            top_logprobs: options.top_n > 0,
            prompt_logprobs: options.prompt_logprobs,
        }
    }
}

#[derive(Serialize)]
pub struct Whole {
    /// What the template made of a chat.
    prompt: Option<String>,
    prompt_token_ids: Arc<[TokenId]>,
    prompt_logprobs: Option<Vec<Option<f32>>>,
    cached_tokens: u32,
    outputs: Vec<Output>,
}

impl Whole {
    fn new(answer: Answer, wanted: Wanted, tokenizer: Option<&Tokenizer>) -> Self {
        let first = &answer.choices[0];
        Self {
            prompt: tokenizer.map(|tokenizer| tokenizer.texts(&first.prompt).concat()),
            prompt_token_ids: first.prompt.clone(),
            prompt_logprobs: (wanted.prompt_logprobs).then(|| logprobs(&first.prefill.tokens)),
            cached_tokens: answer.usage.cached_tokens,
            outputs: (answer.choices.into_iter())
                .map(|choice| Output::whole(choice, wanted))
                .collect(),
        }
    }
}

/// One step of a stream.
#[derive(Serialize)]
pub struct Chunk {
    index: usize,
    output: Output,
}

impl Chunk {
    fn new(step: Step, wanted: Wanted) -> Self {
        let mut output = Output::new(
            step.token.into_iter().collect(),
            step.end.map(|end| *end),
            wanted,
        );
        for delta in step.deltas {
            match delta {
                Delta::Content(text) => output.text.push_str(&text),
                Delta::Reasoning(text) => output.reasoning.push_str(&text),
                Delta::ToolCall { index, id, name } => {
                    output.tool_calls.push((index, id, name, String::new()));
                }
                Delta::Arguments { index, text } => {
                    (output.tool_calls).push((index, String::new(), String::new(), text));
                }
            }
        }
        Self {
            index: step.choice,
            output,
        }
    }
}

/// A choice, or a stretch of one.
#[derive(Serialize)]
struct Output {
    text: String,
    reasoning: String,
    /// Index, id, name and arguments.
    tool_calls: Vec<(usize, String, String, String)>,
    token_ids: Vec<TokenId>,
    logprobs: Option<Vec<Option<f32>>>,
    top_logprobs: Option<Vec<Top>>,
    finish_reason: Option<&'static str>,
    stop_reason: Option<Stop>,
    seed: Option<u64>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Stop {
    String(String),
    Token(TokenId),
}

struct Top(Vec<(TokenId, f32)>);

impl Serialize for Top {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().copied())
    }
}

impl Output {
    fn new(tokens: Vec<Token>, end: Option<End>, wanted: Wanted) -> Self {
        Self {
            text: String::new(),
            reasoning: String::new(),
            tool_calls: Vec::new(),
            token_ids: tokens.iter().map(|token| token.id).collect(),
            logprobs: wanted.logprobs.then(|| logprobs(&tokens)),
            top_logprobs: (wanted.top_logprobs)
                .then(|| tokens.into_iter().map(|token| Top(token.top)).collect()),
            finish_reason: end.as_ref().map(finish_reason),
            seed: end.as_ref().and_then(|end| end.seed),
            stop_reason: end.and_then(|end| match end.finish {
                Finish::StopString(string) => Some(Stop::String(string)),
                Finish::StopToken(id) => Some(Stop::Token(id)),
                Finish::Length | Finish::Eos => None,
            }),
        }
    }

    fn whole(choice: Choice, wanted: Wanted) -> Self {
        let calls = choice.tool_calls.into_iter().enumerate();
        Self {
            text: choice.text,
            reasoning: choice.reasoning,
            tool_calls: calls
                .map(|(index, call)| (index, call.id, call.name, call.arguments))
                .collect(),
            ..Self::new(choice.tokens, Some(choice.end), wanted)
        }
    }
}

fn logprobs(tokens: &[Token]) -> Vec<Option<f32>> {
    tokens.iter().map(|token| token.logprob).collect()
}
