//! A program of its own, because it reads the figures of the whole process.

mod support;

use std::time::Duration;

use support::{Backend, Setup};
use tgi_trtllm_bridge::{End, Request};

/// A field of a `status` file in /proc.
fn field(status: &str, name: &str) -> u64 {
    let line = status.lines().find_map(|line| line.strip_prefix(name));
    let value = line.and_then(|line| line.split_whitespace().next());
    value.map_or(0, |value| value.parse().expect("a number"))
}

fn resident_kib() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").expect("/proc is mounted");
    field(&status, "VmRSS:")
}

/// Counts wake-ups and CPU time of every thread but this one.
fn background_activity() -> Vec<String> {
    let this = std::fs::read_link("/proc/thread-self").expect("/proc is mounted");
    let threads = std::fs::read_dir("/proc/self/task")
        .expect("/proc is mounted")
        .flatten();
    let others = threads.filter(|thread| Some(&*thread.file_name()) != this.file_name());
    let activity = others.map(|thread| {
        let read = |name| std::fs::read_to_string(thread.path().join(name)).unwrap_or_default();
        let stat = read("stat");
        let ticks: Vec<_> = stat
            .rsplit(") ")
            .next()
            .into_iter()
            .flat_map(|rest| rest.split(' ').skip(11).take(2))
            .collect();
        format!(
            "{} {ticks:?}",
            field(&read("status"), "voluntary_ctxt_switches:")
        )
    });
    activity.collect()
}

/// A third of the requests are dropped at once, a third part-way, and a third read to the end.
async fn round(backend: &Backend, random: &mut fastrand::Rng) {
    let mut open = Vec::new();
    for _ in 0..500 {
        let (token, length) = (random.u32(10..1000), random.u32(1..8));
        let request = Request {
            stop_token_ids: vec![1, 2],
            min_new_tokens: random.u32(0..=length),
            logprobs: random.bool(),
            ..Request::greedy([token], length)
        };
        let updates = backend.client.submit(request);
        match random.u8(0..3) {
            0 => {}
            1 => open.push((updates, token, length, random.u32(0..length))),
            _ => open.push((updates, token, length, length)),
        }
    }
    for (mut updates, token, length, wanted) in open {
        for position in 1..=wanted {
            let update = updates.next().await.expect("the answer goes on");
            assert_eq!(update.tokens[0].id, token);
            assert_eq!(update.end, (position == length).then_some(End::Length));
        }
    }
}

#[tokio::test]
async fn a_hundred_thousand_requests_with_cancels_leave_nothing_behind() {
    let mut setup = Setup::default();
    setup.config.max_batch_size = 32;
    let backend = setup.start();
    let mut random = fastrand::Rng::with_seed(0);
    let mut after_warm_up = 0;
    for index in 0..200 {
        round(&backend, &mut random).await;
        if index == 40 {
            after_warm_up = resident_kib();
        }
    }
    backend.generate(Request::greedy([1], 1)).await;
    assert_eq!(backend.idle().await.kv_tokens_used, 0);
    assert_eq!(backend.client.status().in_flight(), 0);
    // A leak of 16 bytes a request would exceed this.
    let resident = resident_kib();
    println!("resident: {after_warm_up} KiB after 20,000 requests, {resident} KiB after 100,000");
    assert!(
        resident < after_warm_up + 1024,
        "{after_warm_up} KiB grew to {resident}"
    );

    // Idle, no thread wakes: not even once for each of the reader's one-second waits.
    tokio::time::sleep(Duration::from_millis(300)).await;
    let before = background_activity();
    tokio::time::sleep(Duration::from_millis(1200)).await;
    assert_eq!(background_activity(), before);

    // The Executor returns from its shutdown only when it holds no request.
    backend.client.shut_down();
    backend.thread.join().unwrap().unwrap();
}
