//! What crossing into C++ costs for each token, beside the synthetic backend in the same run.
//!
//!     cargo bench -p tgi-trtllm-executor
//!
//! Both backends answer at once and are read through the same bridge. The figure is the CPU time of
//! the whole process, so the stand-in Executor's own work counts against the crossing.

#[path = "../backends/trtllm/tests/support/mod.rs"]
mod support;

use cpu_time::ProcessTime;
use support::{LIMITS, Setup};
use tgi_trtllm_bridge::{Client, Request, synthetic};

const TARGET_MICROSECONDS: f64 = 2.0;
const PROMPT_TOKENS: usize = 128;
const NEW_TOKENS: u32 = 256;
const REQUESTS: u32 = 2048;
const ROUNDS: usize = 7;

/// Microseconds of CPU for each token.
async fn measure(client: &Client, streams: u32, logprobs: bool) -> f64 {
    let request = Request {
        stop_token_ids: vec![2],
        logprobs,
        ..Request::greedy([7; PROMPT_TOKENS], NEW_TOKENS)
    };
    let start = ProcessTime::now();
    let mut tasks = tokio::task::JoinSet::new();
    for _ in 0..streams {
        let (client, request) = (client.clone(), request.clone());
        tasks.spawn(async move {
            let mut tokens = 0;
            for _ in 0..REQUESTS / streams {
                let mut updates = client.submit(request.clone());
                while let Some(update) = updates.next().await {
                    tokens += update.tokens.len() as u32;
                }
            }
            tokens
        });
    }
    let tokens: u32 = tasks.join_all().await.into_iter().sum();
    assert_eq!(tokens, REQUESTS * NEW_TOKENS);
    start.elapsed().as_secs_f64() * 1e6 / f64::from(tokens)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let options = synthetic::Options {
        limits: LIMITS,
        step_seconds: 0.0,
    };
    let (synthetic, _thread) = support::open(move |port| synthetic::run(port, options, None));
    let executor = Setup::default().start();

    println!(
        "CPU µs per token, median of {ROUNDS} rounds; the target is to add under {TARGET_MICROSECONDS}"
    );
    println!("streams  logprobs  synthetic  executor  added");
    for (streams, logprobs) in [(256, false), (256, true), (32, false), (8, false)] {
        let (mut baseline, mut crossing) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            baseline.push(measure(&synthetic, streams, logprobs).await);
            crossing.push(measure(&executor.client, streams, logprobs).await);
        }
        let (baseline, crossing) = (median(baseline), median(crossing));
        let added = crossing - baseline;
        println!("{streams:7}  {logprobs:8}  {baseline:9.2}  {crossing:8.2}  {added:5.2}");
    }
}
