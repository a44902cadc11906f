//! Both ends together, with the test playing the backend where it needs to.
#![allow(clippy::unwrap_used)]

use std::time::Duration;

use tgi_trtllm_bridge::*;

const LIMITS: Limits = Limits {
    max_input_tokens: 64,
    max_total_tokens: 128,
    max_batch_size: 2,
    vocab_size: 100,
};

fn finish(connecting: Connecting) -> Client {
    let ready = connecting.wait(Duration::from_secs(30)).unwrap().unwrap();
    let (client, dispatcher) = connecting.finish(ready);
    tokio::spawn(dispatcher.run());
    client
}

fn scripted() -> (Client, Inbox, Outbox) {
    let (connecting, port) = connect(Start::default());
    let (inbox, outbox) = port.open(Ready {
        limits: LIMITS,
        capabilities: Capabilities::all(),
        grammar_check: None,
        adapter_loader: None,
        image_loader: None,
    });
    (finish(connecting), inbox, outbox)
}

fn synthetic() -> Client {
    let (connecting, port) = connect(Start::default());
    let options = synthetic::Options {
        limits: LIMITS,
        step_seconds: 0.0,
    };
    std::thread::spawn(move || synthetic::run(port, options, None));
    finish(connecting)
}

async fn collect(mut updates: Updates) -> (Vec<TokenId>, Vec<End>) {
    let (mut tokens, mut ends) = (Vec::new(), Vec::new());
    while let Some(update) = updates.next().await {
        tokens.extend(update.tokens.iter().map(|token| token.id));
        ends.extend(update.end);
    }
    (tokens, ends)
}

#[tokio::test]
async fn each_request_gets_its_own_tokens_and_one_end() {
    let client = synthetic();
    let streams: Vec<_> = (0..50)
        .map(|n| client.submit(Request::greedy([n, n + 1], 3)))
        .collect();
    for (n, updates) in (0..).zip(streams) {
        assert_eq!(
            collect(updates).await,
            (vec![n, n + 1, n], vec![End::Length])
        );
    }
}

#[tokio::test]
async fn a_stop_token_is_delivered_and_wins_over_the_length() {
    let mut request = Request::greedy([4, 5, 6], 2);
    request.stop_token_ids = vec![5];
    let answer = collect(synthetic().submit(request)).await;
    assert_eq!(answer, (vec![4, 5], vec![End::StopToken]));
}

#[tokio::test]
async fn dropping_the_updates_cancels() {
    let (client, inbox, _outbox) = scripted();
    drop(client.submit(Request::greedy([1], 9)));
    assert!(matches!(inbox.receive(), Command::Submit(1, _)));
    assert!(matches!(inbox.receive(), Command::Cancel(1)));
}

#[tokio::test]
async fn a_fatal_error_ends_running_and_later_requests() {
    let (client, _inbox, outbox) = scripted();
    let running = client.submit(Request::greedy([1], 9));
    outbox.fail("the GPU fell off the bus");
    let gone = vec![End::BackendGone("the GPU fell off the bus".into())];
    assert_eq!(collect(running).await.1, gone);
    assert_eq!(
        collect(client.submit(Request::greedy([1], 9))).await.1,
        gone
    );
    assert_eq!(client.status().failed().await, "the GPU fell off the bus");
}

#[tokio::test]
async fn a_backend_that_just_returns_has_died() {
    let (client, inbox, outbox) = scripted();
    let running = client.submit(Request::greedy([1], 9));
    drop((inbox, outbox));
    assert!(matches!(
        collect(running).await.1[..],
        [End::BackendGone(_)]
    ));
    assert!(client.status().fatal().is_some());
}

#[tokio::test]
async fn a_shutdown_is_not_a_death() {
    let (client, inbox, outbox) = scripted();
    client.shut_down();
    assert!(matches!(inbox.receive(), Command::Shutdown));
    drop((inbox, outbox));
    assert_eq!(client.status().fatal(), None);
}

#[test]
fn a_failed_start_carries_its_reason() {
    let (connecting, port) = connect(Start::default());
    assert!(matches!(connecting.wait(Duration::ZERO), Ok(None)));
    port.fail("no weights");
    let error = connecting.wait(Duration::ZERO).err().unwrap();
    assert_eq!(error.to_string(), "no weights");
}
