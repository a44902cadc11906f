use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::{Request as HttpRequest, StatusCode};
use axum::response::Response;
use serde_json::{Value, json};
use tgi_trtllm_bridge::{self as bridge, *};
use tokio::runtime::Runtime;
use tower::ServiceExt;

use super::vocabularies::{EOS, Kind, VOCAB_SIZE};
use crate::adapters::Adapters;
use crate::admission::Admission;
use crate::telemetry::Telemetry;
use crate::{Config, FetchAdapter, Generator, Model, api};

pub(super) const CONTEXT: u32 = 256;
pub(super) const CHAT: &str = "/v1/chat/completions";
pub(super) const COMPLETIONS: &str = "/v1/completions";

type Script = Box<dyn FnMut(&Request) -> Vec<Update> + Send>;

pub(super) struct Harness {
    pub(super) runtime: Runtime,
    pub(super) generator: Generator,
    routes: Router,
    script: Arc<Mutex<Script>>,
    commands: mpsc::Receiver<Command>,
}

impl Harness {
    pub(super) fn new(kind: Kind) -> Self {
        Self::with(kind, |_, _| {})
    }

    pub(super) fn with(kind: Kind, adjust: impl FnOnce(&mut Config, &mut Ready)) -> Self {
        let template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}";
        let config = json!({
            "model_id": "tiny",
            "tokenizer_json": kind.json().to_string(),
            "chat_templates": {"default": template},
            "special_tokens": {"bos_token": "<s>"},
            "eos_token_ids": [EOS],
        });
        let mut config = serde_json::from_value(config).unwrap();
        let mut ready = Ready {
            limits: Limits {
                max_input_tokens: CONTEXT,
                max_total_tokens: CONTEXT,
                max_batch_size: 8,
                vocab_size: VOCAB_SIZE,
            },
            capabilities: Capabilities::all(),
            grammar_check: Some(Arc::new(|grammar| Ok(grammar.clone()))),
            adapter_loader: None,
            image_loader: None,
        };
        adjust(&mut config, &mut ready);

        let (connecting, port) = bridge::connect(Start::default());
        let (inbox, outbox) = port.open(ready.clone());
        let script: Script = Box::new(|request| updates(request, &[EOS], &[1]));
        let script = Arc::new(Mutex::new(script));
        let (record, commands) = mpsc::channel();
        let shared = script.clone();
        std::thread::spawn(move || follow(&shared, &inbox, &outbox, &record));

        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().build().unwrap();
        let adapters = Adapters::new(&config, &ready).unwrap();
        let fetch: FetchAdapter = Arc::new(|source| Ok(format!("/fetched/{source}")));
        let fetch = adapters.are_enabled().then_some(fetch);
        let (client, dispatcher) = connecting.finish(ready);
        runtime.spawn(dispatcher.run());
        let (admission, telemetry) = (Admission::new(16), Telemetry::default());
        let generator = Generator::new(
            Model::load(config).unwrap(),
            adapters,
            client,
            admission,
            telemetry,
        );
        Self {
            routes: api::routes(generator.clone(), 0, fetch),
            runtime,
            generator,
            script,
            commands,
        }
    }

    pub(super) fn script(&self, script: impl FnMut(&Request) -> Vec<Update> + Send + 'static) {
        *self.script.lock().unwrap() = Box::new(script);
    }

    /// The backend will draw these tokens, one in each step.
    pub(super) fn says(&self, tokens: impl Into<Vec<TokenId>>) {
        let tokens = tokens.into();
        self.script(move |request| updates(request, &tokens, &[1]));
    }

    pub(super) fn next_command(&self) -> Command {
        self.commands.recv_timeout(Duration::from_secs(30)).unwrap()
    }

    /// What has reached the backend since the last call.
    pub(super) fn submitted(&self) -> Vec<Request> {
        let request = |command| match command {
            Command::Submit(_, request) => Some(*request),
            _ => None,
        };
        self.commands.try_iter().filter_map(request).collect()
    }

    /// Returns once the headers are there.
    pub(super) async fn send(&self, path: &str, body: String) -> Response {
        let request = HttpRequest::post(path).body(Body::from(body)).unwrap();
        self.routes.clone().oneshot(request).await.unwrap()
    }

    pub(super) fn post_text(&self, path: &str, body: String) -> (StatusCode, String) {
        self.runtime.block_on(async {
            let response = self.send(path, body).await;
            let status = response.status();
            let bytes = axum::body::to_bytes(response.into_body(), usize::MAX).await;
            (status, String::from_utf8(bytes.unwrap().into()).unwrap())
        })
    }

    pub(super) fn post(&self, path: &str, body: &Value) -> (StatusCode, Value) {
        let (status, text) = self.post_text(path, body.to_string());
        (status, serde_json::from_str(&text).unwrap())
    }

    pub(super) fn whole(&self, path: &str, body: &Value) -> Value {
        let (status, answer) = self.post(path, body);
        assert_eq!(status, StatusCode::OK, "{answer}");
        answer
    }

    /// The JSON events of the same request, streamed.
    pub(super) fn events(&self, path: &str, body: &Value) -> Vec<Value> {
        let path = path.replace("/generate", "/generate_stream");
        let (status, text) =
            self.post_text(&path, merged(body, json!({"stream": true})).to_string());
        assert_eq!(status, StatusCode::OK, "{text}");
        assert!(!text.contains(['\u{85}', '\u{2028}', '\u{2029}', '\r']));
        let data = text.split_terminator("\n\n").filter(|event| *event != ":");
        let data = data.map(|event| event.strip_prefix("data: ").unwrap());
        let data = data.filter(|data| *data != "[DONE]");
        data.map(|data| serde_json::from_str(data).unwrap())
            .collect()
    }

    /// The request that `options` on this route become.
    pub(super) fn request_for(&self, path: &str, options: Value) -> Request {
        self.whole(path, &body(path, options));
        self.submitted().pop().unwrap()
    }

    /// The message with which `options` are refused, whole and streamed, before any work.
    pub(super) fn refusal(&self, path: &str, options: Value) -> String {
        self.submitted();
        let request = body(path, options);
        let (status, error) = self.post(path, &request);
        let streamed_path = path.replace("/generate", "/generate_stream");
        let streamed = self.post(&streamed_path, &merged(&request, json!({"stream": true})));
        assert_eq!(streamed.0, status, "{request}");
        assert_eq!(error["error_type"], "validation", "{request}");
        assert_eq!(self.submitted(), []);
        let (expected, message) = match path {
            "/generate" => (422, &error["error"]),
            _ => (400, &error["error"]["message"]),
        };
        assert_eq!(status, expected, "{request}");
        message.as_str().unwrap().into()
    }
}

impl Drop for Harness {
    fn drop(&mut self) {
        self.generator.client().shut_down();
    }
}

fn follow(script: &Mutex<Script>, inbox: &Inbox, outbox: &Outbox, record: &mpsc::Sender<Command>) {
    loop {
        let command = inbox.receive();
        let (id, updates) = match &command {
            Command::Submit(id, request) => (*id, script.lock().unwrap()(request)),
            Command::Cancel(id) => (*id, Vec::new()),
            Command::Shutdown => return,
        };
        let _ = record.send(command);
        for update in updates {
            outbox.send(vec![Update { id, ..update }]);
        }
    }
}

/// What a backend that draws `tokens` sends, in updates of `sizes` over and over. The sequence
/// does not end if the tokens run out first.
pub(super) fn updates(request: &Request, tokens: &[TokenId], sizes: &[usize]) -> Vec<Update> {
    let mut tokens = tokens.iter().zip(1..).peekable();
    let mut updates = Vec::new();
    for &size in sizes.iter().cycle() {
        let mut update = Update::default();
        for (&id, count) in tokens.by_ref().take(size) {
            update.tokens.push(Token::new(id, Some(-0.5)));
            if count > request.min_new_tokens && request.stop_token_ids.contains(&id) {
                update.end = Some(End::StopToken);
            } else if count == request.max_new_tokens {
                update.end = Some(End::Length);
            }
            if update.end.is_some() {
                break;
            }
        }
        let last = update.end.is_some() || tokens.peek().is_none();
        updates.push(update);
        if last {
            break;
        }
    }
    updates
}

pub(super) fn merged(base: &Value, more: Value) -> Value {
    let mut merged = base.as_object().unwrap().clone();
    merged.extend(more.as_object().unwrap().clone());
    merged.into()
}

/// A request for this route with the prompt `go`.
pub(super) fn body(path: &str, options: Value) -> Value {
    match path {
        CHAT => merged(
            &json!({"messages": [{"role": "user", "content": "go"}]}),
            options,
        ),
        COMPLETIONS => merged(&json!({"prompt": "go"}), options),
        _ => json!({"inputs": "go", "parameters": options}),
    }
}

/// A request with these options on each API.
pub(super) fn on_every_api(options: &Value) -> [(&'static str, Value); 6] {
    let with = |base| merged(&base, options.clone());
    [
        (CHAT, body(CHAT, options.clone())),
        (COMPLETIONS, body(COMPLETIONS, options.clone())),
        ("/generate", body("/generate", options.clone())),
        ("/v1/messages", body(CHAT, options.clone())),
        ("/v1/responses", with(json!({"input": "go"}))),
        (
            "/v2/models/ensemble/generate",
            with(json!({"text_input": "go"})),
        ),
    ]
}

/// The strings at this JSON pointer in each event, joined.
pub(super) fn joined(events: &[Value], pointer: &str) -> String {
    let parts = events
        .iter()
        .filter_map(|event| event.pointer(pointer)?.as_str());
    parts.collect()
}
