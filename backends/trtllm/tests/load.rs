//! Many requests, cancels, faults and shutdown, through the real adapter.

mod support;

use std::path::Path;
use std::time::Duration;

use support::{Answer, Setup};
use tgi_trtllm_bridge::{End, Request};
use tgi_trtllm_executor::{Config, Error, Executor, LoraLimits};

const ENDLESS: u32 = 90_000;

fn paced(max_batch_size: u32) -> Setup {
    let mut setup = Setup {
        pass: Duration::from_millis(1),
        ..Setup::default()
    };
    setup.config.max_batch_size = max_batch_size;
    setup
}

#[tokio::test]
async fn a_request_cancelled_in_line_never_reaches_the_executor() {
    let backend = paced(1).start();
    let mut running = backend.client.submit(Request::greedy([1], ENDLESS));
    running.next().await;
    let waiting: Vec<_> = (0..50)
        .map(|_| backend.client.submit(Request::greedy([2], 9)))
        .collect();
    let stats = backend.stats_when(|stats| stats.waiting == 50).await;
    assert_eq!(stats.running, 1);
    assert!(stats.kv_tokens_used > u64::from(ENDLESS) && stats.kv_tokens_total == 100_000);

    drop(waiting);
    // The one spare request is in the Executor's queue, where a cancel cannot reach it.
    backend.stats_when(|stats| stats.waiting == 1).await;
    drop(running);
    let stats = backend.idle().await;
    assert_eq!((stats.prefill_steps, stats.kv_tokens_used), (2, 0));
}

#[tokio::test]
async fn more_requests_than_the_window_are_all_answered() {
    let backend = paced(2).start();
    let submit = |token| backend.client.submit(Request::greedy([token], 3));
    for (token, updates) in (0..40).zip((0..40).map(submit).collect::<Vec<_>>()) {
        assert_eq!(Answer::read(updates).await.tokens, [token; 3]);
    }
}

#[tokio::test]
async fn an_urgent_request_passes_the_spare_ones_inside_the_executor() {
    // With a batch of 16, two spare requests wait inside the Executor.
    let backend = paced(16).start();
    let submit = |priority| {
        backend.client.submit(Request {
            priority,
            ..Request::greedy([1], ENDLESS)
        })
    };
    let mut running: Vec<_> = (0..16).map(|_| submit(0)).collect();
    backend.stats_when(|stats| stats.running == 16).await;
    let (mut spare, idle) = (vec![submit(5), submit(5)], submit(9));
    let mut urgent = submit(-1);
    backend.stats_when(|stats| stats.waiting == 4).await;

    // The first place that is freed lets the urgent one in, and may itself go to a spare request.
    running.pop();
    backend.stats_when(|stats| stats.waiting == 3).await;
    running.pop();
    tokio::select! {
        biased;
        _ = spare[1].next() => panic!("the later priority went first"),
        first = urgent.next() => assert_eq!(first.unwrap().end, None),
    }
    drop((running, spare, idle, urgent));
    backend.idle().await;
}

#[tokio::test]
async fn a_request_whose_adapter_has_been_unloaded_fails_and_gives_up_its_turn() {
    let mut setup = paced(8);
    setup.config.lora = Some(LoraLimits {
        max_loras: 1,
        max_rank: 1,
        modules: 1,
    });
    let backend = setup.start();
    for id in [1, 2] {
        backend.loras.load(id, &[1, 0, 1], &[0; 4], true).unwrap();
    }
    backend.loras.unload(1).unwrap();
    let [gone, kept] = [1, 2].map(|adapter| {
        backend.client.submit(Request {
            adapter,
            ..Request::greedy([1], 20)
        })
    });
    let gone = Answer::read(gone).await;
    assert_eq!(gone.error(), "the request's adapter is not loaded");
    assert_eq!(Answer::read(kept).await.end, End::Length);
}

#[tokio::test]
async fn answers_without_a_limit_share_the_cache() {
    let mut setup = paced(8);
    setup.config.kv_max_tokens = Some(100_000);
    setup.config.max_segment_tokens = Some(2048);
    let backend = setup.start();
    let _open: Vec<_> = (0..8)
        .map(|_| backend.client.submit(Request::greedy([1], ENDLESS)))
        .collect();
    backend.stats_when(|stats| stats.running == 8).await;
}

#[tokio::test]
async fn one_failed_pass_ends_its_requests_and_the_backend_goes_on() {
    let backend = paced(4).start();
    for _ in 0..5 {
        backend.set_fault("fail-once");
        let answer = backend.generate(Request::greedy([1], ENDLESS)).await;
        assert!(matches!(answer.end, End::Failed(_)));
        assert!(
            answer.error().ends_with("injected fault"),
            "no stack: {}",
            answer.error()
        );
        assert_eq!(
            backend.generate(Request::greedy([2], 2)).await.tokens,
            [2, 2]
        );
    }
    assert_eq!(backend.client.status().fatal(), None);
}

#[tokio::test]
async fn passes_that_keep_failing_are_fatal_without_any_further_request() {
    let backend = paced(1).start();
    let submit = |_| backend.client.submit(Request::greedy([1], ENDLESS));
    let open: Vec<_> = (0..10).map(submit).collect();
    backend
        .stats_when(|stats| stats.running + stats.waiting == 10)
        .await;
    backend.set_fault("fail");
    assert!(
        backend
            .client
            .status()
            .failed()
            .await
            .contains("keeps failing")
    );
    for updates in open {
        assert!(
            Answer::read(updates)
                .await
                .error()
                .contains("injected fault")
        );
    }
    assert!(backend.thread.join().unwrap().is_err());
}

#[tokio::test]
async fn a_hung_pass_stops_the_heartbeat() {
    let backend = paced(1).start();
    backend.set_fault("hang");
    let updates = backend.client.submit(Request::greedy([1], 2));
    // Longer than the reader's wait, whose running out must not count as progress.
    tokio::time::sleep(Duration::from_millis(1300)).await;
    assert_eq!(backend.client.status().heartbeat(), 0);
    backend.clear_fault();
    assert_eq!(Answer::read(updates).await.tokens, [1, 1]);
    assert!(backend.client.status().heartbeat() > 0);
}

#[tokio::test]
async fn the_alarm_ends_every_request_though_the_executor_hangs() {
    let backend = paced(1).start();
    backend.set_fault("hang");
    let updates = backend.client.submit(Request::greedy([1], 2));
    backend.stats_when(|stats| stats.waiting == 1).await;
    backend.alarm.raise("rank 1 died");
    assert_eq!(
        Answer::read(updates).await.end,
        End::BackendGone("rank 1 died".into())
    );
    assert!(backend.thread.join().unwrap().is_err());
}

#[tokio::test]
async fn shutdown_cancels_what_the_executor_would_otherwise_finish() {
    let backend = Setup {
        pass: Duration::from_millis(20),
        ..paced(2)
    }
    .start();
    let submit = |_| backend.client.submit(Request::greedy([1], ENDLESS));
    let _open: Vec<_> = (0..5).map(submit).collect();
    backend.stats_when(|stats| stats.running == 2).await;
    backend.client.shut_down();
    backend.thread.join().unwrap().unwrap();
    assert_eq!(backend.client.status().fatal(), None);
}

#[test]
fn a_failed_warm_up_is_a_start_up_error() {
    let (folder, executor) = Setup::default().load();
    std::fs::write(folder.path().join("fault"), "fail").unwrap();
    let error = executor.unwrap().warm_up().unwrap_err();
    assert!(error.to_string().contains("injected fault"));
}

#[test]
fn a_library_that_is_not_the_adapter_is_named() {
    let stand_in = support::ADAPTER.with_file_name("libtensorrt_llm.so");
    for (path, words) in [
        (Path::new("/none/a.so"), "/none/a.so"),
        (&stand_in, "tgi_abi_version"),
    ] {
        let Err(Error::Load(reason)) = Executor::load(path, Config::default()) else {
            panic!("{path:?} loaded");
        };
        assert!(reason.contains(words), "{reason}");
    }
}
