//! What one request gets back, through the real adapter.

mod support;

use support::Setup;
use tgi_trtllm_bridge::{End, Grammar, Request, TokenId};
use tgi_trtllm_executor::GuidedDecoding;

fn request(prompt: &[TokenId], max_new_tokens: u32, stops: &[TokenId]) -> Request {
    Request {
        stop_token_ids: stops.into(),
        logprobs: true,
        ..Request::greedy(prompt, max_new_tokens)
    }
}

/// The stand-in's echo gives each token this log probability.
fn logprobs(tokens: &[TokenId]) -> Vec<Option<f32>> {
    tokens
        .iter()
        .map(|&id| Some(-(id as f32) / 1024.0))
        .collect()
}

#[tokio::test]
async fn an_answer_has_one_prefill_and_a_log_probability_for_each_token() {
    let answer = Setup::default()
        .start()
        .generate(request(&[5, 6, 7], 4, &[]))
        .await;
    assert_eq!(
        (&answer.tokens[..], &answer.end),
        (&[5, 6, 7, 5][..], &End::Length)
    );
    assert_eq!(answer.logprobs, logprobs(&[5, 6, 7, 5]));
    let prefills: Vec<_> = answer
        .updates
        .iter()
        .map(|update| update.prefill.is_some())
        .collect();
    assert_eq!(prefills, [true, false, false, false]);
}

#[tokio::test]
async fn every_stop_token_is_reported_with_its_log_probability() {
    let backend = Setup::default().start();
    for stop in [7, 11, 12] {
        let answer = backend
            .generate(request(&[5, stop, 6], 9, &[7, 11, 12]))
            .await;
        assert_eq!(
            (&answer.tokens[..], &answer.end),
            (&[5, stop][..], &End::StopToken)
        );
        assert_eq!(answer.logprobs, logprobs(&[5, stop]));
    }
}

#[tokio::test]
async fn a_stop_token_may_come_first_and_wins_a_tie_with_the_length() {
    let answer = Setup::default()
        .start()
        .generate(request(&[7], 1, &[7]))
        .await;
    assert_eq!(
        (&answer.tokens[..], &answer.end),
        (&[7][..], &End::StopToken)
    );
    assert!(answer.updates[0].prefill.is_some());
}

#[tokio::test]
async fn the_minimum_holds_back_a_single_stop_token() {
    let request = Request {
        min_new_tokens: 2,
        ..request(&[7, 5], 9, &[7])
    };
    let answer = Setup::default().start().generate(request).await;
    assert_eq!(
        (&answer.tokens[..], &answer.end),
        (&[5, 5, 7][..], &End::StopToken)
    );
    assert_eq!(answer.logprobs[2], None);
}

#[tokio::test]
async fn the_minimum_holds_back_several_stop_tokens() {
    let backend = Setup::default().start();
    let several = |max| Request {
        min_new_tokens: 3,
        ..request(&[8, 7, 5], max, &[7, 8])
    };
    let answer = backend.generate(several(9)).await;
    assert_eq!(
        (&answer.tokens[..], &answer.end),
        (&[5, 5, 5, 8][..], &End::StopToken)
    );
    let answer = backend.generate(several(3)).await;
    assert_eq!(
        (&answer.tokens[..], &answer.end),
        (&[5, 5, 5][..], &End::Length)
    );
}

#[tokio::test]
async fn a_long_answer_goes_in_segments_that_each_continue_the_last() {
    let mut setup = Setup::default();
    setup.config.max_segment_tokens = Some(4);
    let answer = setup.start().generate(request(&[1, 2, 3], 10, &[])).await;
    // Each segment echoes its own prompt: [1, 2, 3], then that and the first segment's answer, and so on.
    let expected = [1, 2, 3, 1, 1, 2, 3, 1, 1, 2];
    assert_eq!(
        (&answer.tokens[..], &answer.end),
        (&expected[..], &End::Length)
    );
    assert_eq!(answer.logprobs, logprobs(&expected));
    assert_eq!(
        answer
            .updates
            .iter()
            .filter(|update| update.prefill.is_some())
            .count(),
        1
    );
}

#[tokio::test]
async fn drafts_past_the_end_of_a_segment_are_neither_kept_nor_the_answers_end() {
    let mut setup = Setup {
        draft_tokens: 2,
        ..Setup::default()
    };
    setup.config.max_segment_tokens = Some(4);
    let answer = setup.start().generate(request(&[1, 2, 3], 10, &[])).await;
    assert_eq!(answer.tokens, [1, 2, 3, 1, 1, 2, 3, 1, 1, 2]);
}

#[tokio::test]
async fn a_segment_takes_the_rest_if_the_next_prompt_would_be_too_long() {
    let mut setup = Setup::default();
    setup.config.chunked_context = false;
    (setup.config.max_num_tokens, setup.config.max_input_tokens) = (10, 10);
    setup.config.max_segment_tokens = Some(4);
    let answer = setup.start().generate(request(&[1, 2, 3], 13, &[])).await;
    // The second segment echoes a prompt of seven tokens, to the end.
    let expected = [1, 2, 3, 1, 1, 2, 3, 1, 2, 3, 1, 1, 2];
    assert_eq!(
        (&answer.tokens[..], &answer.end),
        (&expected[..], &End::Length)
    );
}

#[tokio::test]
async fn drafts_bring_several_tokens_at_once_and_none_after_a_stop() {
    let backend = Setup {
        draft_tokens: 2,
        ..Setup::default()
    }
    .start();
    let answer = backend
        .generate(request(&[1, 2, 3, 4, 5, 6], 20, &[5]))
        .await;
    assert_eq!(
        (&answer.tokens[..], &answer.end),
        (&[1, 2, 3, 4, 5][..], &End::StopToken)
    );
    assert_eq!(answer.logprobs, logprobs(&[1, 2, 3, 4, 5]));
    let drafts: Vec<_> = answer
        .updates
        .iter()
        .map(|step| (step.drafted, step.accepted))
        .collect();
    assert_eq!(drafts, [(2, 2), (2, 1)]);
}

#[tokio::test]
async fn an_answer_that_the_executor_shortens_ends_by_length() {
    let mut setup = Setup::default();
    setup.config.kv_max_tokens = Some(64);
    setup.config.max_segment_tokens = Some(100);
    let answer = setup.start().generate(request(&[1], 500, &[])).await;
    assert_eq!((answer.tokens.len(), answer.end), (32, End::Length));
}

fn guided() -> Setup {
    let mut setup = Setup::default();
    setup.config.max_segment_tokens = Some(2);
    setup.config.guided_decoding = Some(GuidedDecoding {
        vocabulary: vec!["a".into()],
        tokenizer_json: "{}".into(),
        eos_token_ids: vec![9],
    });
    setup
}

#[tokio::test]
async fn a_grammar_runs_in_one_segment_and_stops_at_eos_even_when_told_to_ignore_it() {
    let grammar = Some(Grammar::Regex("a+".into()));
    let request = Request {
        grammar,
        ..request(&[1, 2, 3, 9], 20, &[])
    };
    let answer = guided().start().generate(request).await;
    assert_eq!(
        (&answer.tokens[..], &answer.end),
        (&[1, 2, 3, 9][..], &End::StopToken)
    );
}

#[tokio::test]
async fn a_request_that_cannot_run_fails_alone_and_says_why() {
    let mut setup = Setup::default();
    setup.config.chunked_context = false;
    setup.config.max_num_tokens = 64;
    setup.config.max_input_tokens = 64;
    let backend = setup.start();
    let grammar = Some(Grammar::Regex("a".into()));
    for (bad, reason) in [
        (
            request(&[1, 1024], 1, &[]),
            "token id 1024 is outside the vocabulary",
        ),
        (request(&[1; 65], 1, &[]), "Prompt length (65) exceeds"),
        (
            Request {
                grammar: grammar.clone(),
                ..request(&[1], 1, &[])
            },
            "GuidedDecoder is not",
        ),
        (
            Request {
                grammar,
                min_new_tokens: 1,
                ..request(&[1], 2, &[])
            },
            "cannot be combined",
        ),
        (
            Request {
                min_new_tokens: 64,
                ..request(&[1], 99, &[2, 3])
            },
            "engine's input limit",
        ),
    ] {
        let neighbour = backend.client.submit(request(&[4], 50, &[]));
        let answer = backend.generate(bad).await;
        assert!(answer.error().contains(reason), "{}", answer.error());
        assert_eq!(support::Answer::read(neighbour).await.tokens, [4; 50]);
    }
    assert_eq!(backend.client.status().fatal(), None);
}
