//! The unchanged adapter on the stand-in Executor, whose engine here repeats the prompt.
#![allow(
    dead_code,
    unreachable_pub,
    clippy::unwrap_used,
    reason = "shared by several programs"
)]

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use tempfile::TempDir;
use tgi_trtllm_bridge::{
    Capabilities, Client, End, Limits, Port, Ready, Request, Start, Stats, TokenId, Update,
    Updates, connect,
};
use tgi_trtllm_executor::{Alarm, Config, Error, Executor, Loras};

pub static ADAPTER: LazyLock<PathBuf> = LazyLock::new(|| {
    let here = Path::new(env!("CARGO_MANIFEST_DIR"));
    let make = Command::new("make")
        .arg("stand-in")
        .current_dir(here)
        .output();
    let make = make.expect("make must be installed");
    assert!(
        make.status.success(),
        "{}",
        String::from_utf8_lossy(&make.stderr)
    );
    here.join("../../build/trtllm/prefix/lib/libtgi_trtllm_adapter.so")
});

pub const LIMITS: Limits = Limits {
    max_input_tokens: 99_999,
    max_total_tokens: 100_000,
    max_batch_size: 256,
    vocab_size: 1024,
};

pub struct Setup {
    pub config: Config,
    pub pass: Duration,
    pub draft_tokens: u32,
}

impl Default for Setup {
    fn default() -> Self {
        let config = Config {
            vocab_size: LIMITS.vocab_size,
            max_input_tokens: LIMITS.max_input_tokens,
            max_batch_size: LIMITS.max_batch_size,
            max_num_tokens: 8192,
            tokens_per_block: 32,
            chunked_context: true,
            ..Config::default()
        };
        Self {
            config,
            pass: Duration::ZERO,
            draft_tokens: 0,
        }
    }
}

impl Setup {
    pub fn load(self) -> (TempDir, Result<Executor, Error>) {
        let folder = tempfile::tempdir().unwrap();
        let built = serde_json::json!({
            "vocab_size": LIMITS.vocab_size,
            "max_seq_len": LIMITS.max_total_tokens,
            "max_draft_len": self.draft_tokens,
            "max_lora_rank": self.config.lora.map(|lora| lora.max_rank),
        });
        std::fs::write(folder.path().join("config.json"), built.to_string()).unwrap();
        let engine = format!("echo {}", self.pass.as_micros());
        std::fs::write(folder.path().join("rank0.engine"), engine).unwrap();
        let engine_folder = folder.path().to_str().unwrap().into();
        let executor = Executor::load(
            &ADAPTER,
            Config {
                engine_folder,
                ..self.config
            },
        );
        (folder, executor)
    }

    /// Call it inside a runtime.
    pub fn start(self) -> Backend {
        let (folder, executor) = self.load();
        let mut executor = executor.unwrap();
        executor.warm_up().unwrap();
        let (alarm, loras) = (executor.alarm(), executor.loras());
        let ready = Ready {
            limits: LIMITS,
            capabilities: Capabilities::all(),
            grammar_check: None,
            adapter_loader: None,
            image_loader: None,
        };
        let (client, thread) = open(|port| executor.serve(port, ready));
        Backend {
            client,
            alarm,
            loras,
            thread,
            folder,
        }
    }
}

/// Runs a backend on a thread of its own, and the router's end on the current runtime.
pub fn open<T: Send + 'static>(
    backend: impl FnOnce(Port) -> T + Send + 'static,
) -> (Client, JoinHandle<T>) {
    let (connecting, port) = connect(Start::default());
    let thread = std::thread::spawn(|| backend(port));
    let ready = connecting.wait(Duration::from_secs(60)).unwrap().unwrap();
    let (client, dispatcher) = connecting.finish(ready);
    tokio::spawn(dispatcher.run());
    (client, thread)
}

pub struct Backend {
    pub client: Client,
    pub alarm: Alarm,
    pub loras: Loras,
    pub thread: JoinHandle<Result<(), Error>>,
    pub folder: TempDir,
}

impl Backend {
    pub async fn generate(&self, request: Request) -> Answer {
        Answer::read(self.client.submit(request)).await
    }

    pub fn set_fault(&self, fault: &str) {
        std::fs::write(self.folder.path().join("fault"), fault).unwrap();
    }

    pub fn clear_fault(&self) {
        std::fs::remove_file(self.folder.path().join("fault")).unwrap();
    }

    pub async fn stats_when(&self, condition: impl Fn(&Stats) -> bool) -> Stats {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            let stats = self.client.status().stats();
            if condition(&stats) {
                return stats;
            }
            assert!(Instant::now() < deadline, "still {stats:?}");
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    pub async fn idle(&self) -> Stats {
        self.stats_when(|stats| stats.waiting + stats.running == 0)
            .await
    }
}

pub struct Answer {
    pub updates: Vec<Update>,
    pub tokens: Vec<TokenId>,
    pub logprobs: Vec<Option<f32>>,
    pub end: End,
}

impl Answer {
    pub async fn read(mut stream: Updates) -> Self {
        let mut updates = Vec::new();
        while let Some(update) = stream.next().await {
            updates.push(update);
        }
        let tokens = || updates.iter().flat_map(|update| &update.tokens);
        Self {
            tokens: tokens().map(|token| token.id).collect(),
            logprobs: tokens().map(|token| token.logprob).collect(),
            end: updates.last().unwrap().end.clone().unwrap(),
            updates,
        }
    }

    pub fn error(&self) -> &str {
        match &self.end {
            End::Failed(reason) | End::BackendGone(reason) => reason,
            end => panic!("it ended with {end:?}"),
        }
    }
}
