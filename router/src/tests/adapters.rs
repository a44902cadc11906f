//! Which adapter a request gets, and when the backend may free it.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use serde_json::{Value, json};
use tgi_trtllm_bridge::{Adapter, AdapterId, AdapterLoader, Command};

use super::harness::{CHAT, COMPLETIONS, Harness, body, on_every_api};
use super::vocabularies::{EOS, Kind};

const LOAD: &str = "/v1/load_lora_adapter";
const UNLOAD: &str = "/v1/unload_lora_adapter";

struct Loader(mpsc::Sender<AdapterId>);

impl AdapterLoader for Loader {
    fn load(&self, adapter: &Adapter) -> Result<(), String> {
        match adapter.path.as_str() {
            "/fetched/dora" => Err("it uses DoRA".into()),
            _ => Ok(()),
        }
    }

    fn unload(&self, id: AdapterId) -> Result<(), String> {
        self.0.send(id).map_err(|error| error.to_string())
    }
}

/// `pirate` is 1 and `org/poet` is 2. The receiver gets the ids that the backend unloads.
fn with_adapters() -> (Harness, mpsc::Receiver<AdapterId>) {
    let (sender, unloaded) = mpsc::channel();
    let harness = Harness::with(Kind::ByteLevel, |config, ready| {
        let initial = ["pirate", "org/poet"];
        let initial = initial.map(|name| json!({"name": name, "source": name, "folder": name}));
        let adapters = json!({"initial": initial, "max_loras": 4});
        config.adapters = serde_json::from_value(adapters).unwrap();
        config.served_model_aliases = vec!["small".into()];
        ready.adapter_loader = Some(Arc::new(Loader(sender)));
    });
    (harness, unloaded)
}

/// The APIs whose body has a `model`.
fn with_model(name: &Value) -> impl Iterator<Item = (&'static str, Value)> + use<> {
    let all = on_every_api(&json!({"model": name})).into_iter();
    all.filter(|(path, _)| path.starts_with("/v1/"))
}

fn adapter_of(harness: &Harness, path: &str, request: &Value) -> (AdapterId, Value) {
    let name = harness.whole(path, request)["model"].take();
    (harness.submitted().pop().unwrap().adapter, name)
}

#[test]
fn every_api_picks_an_adapter_and_answers_in_its_name() {
    let (harness, _) = with_adapters();
    for (path, request) in on_every_api(&json!({"adapter_id": "org/poet", "model": "tiny"})) {
        assert_eq!(adapter_of(&harness, path, &request).0, 2, "{path}");
    }
    for (path, request) in with_model(&json!("pirate")) {
        assert_eq!(adapter_of(&harness, path, &request), (1, json!("pirate")));
        let mut streamed = request.clone();
        streamed["stream"] = true.into();
        let (_, events) = harness.post_text(path, streamed.to_string());
        assert!(events.contains(r#""model":"pirate""#), "{path}: {events}");
    }
    for name in [
        json!(null),
        json!(""),
        json!("tgi"),
        json!("tiny"),
        json!("small"),
    ] {
        for (path, request) in with_model(&name) {
            assert_eq!(adapter_of(&harness, path, &request), (0, json!("tiny")));
        }
    }
    for (name, id) in [("ensemble", 0), ("pirate", 1), ("org%2Fpoet", 2)] {
        let path = format!("/v2/models/{name}/generate");
        assert_eq!(
            adapter_of(&harness, &path, &json!({"text_input": "go"})).0,
            id
        );
    }
    let both = json!({"model": "pirate", "adapter_id": "org/poet"});
    assert!(harness.refusal(CHAT, both).contains("`model` another"));
}

#[test]
fn an_unknown_name_is_not_found_only_where_there_are_adapters() {
    let ((harness, _), plain) = (with_adapters(), Harness::new(Kind::ByteLevel));
    let triton = ("/v2/models/gpt-4/generate", json!({"text_input": "go"}));
    for (path, request) in with_model(&json!("gpt-4")).chain([triton]) {
        assert_eq!(harness.post(path, &request).0, 404, "{path}");
        assert_eq!(adapter_of(&plain, path, &request).0, 0, "{path}");
    }
    for (path, request) in on_every_api(&json!({"adapter_id": "gpt-4"})) {
        assert_eq!(harness.post(path, &request).0, 404, "{path}");
        let (status, error) = plain.post(path, &request);
        assert!(status.is_client_error() && status != 404, "{path}");
        assert!(error.to_string().contains("--lora-adapters"), "{error}");
    }
    assert_eq!(harness.submitted(), []);
}

#[test]
fn a_load_that_is_refused_changes_nothing() {
    let (harness, unloaded) = with_adapters();
    for (name, path, in_place, expected, reason) in [
        ("pirate", "new", false, 400, "is taken"),
        ("pirate", "dora", true, 500, "it uses DoRA"),
        ("small", "new", true, 400, "base model"),
        ("a,b", "new", false, 400, "comma"),
        ("", "new", false, 400, "from 1 to"),
        ("new", " ", false, 400, "`lora_path`"),
    ] {
        let request = json!({"lora_name": name, "lora_path": path, "load_inplace": in_place});
        let (status, error) = harness.post(LOAD, &request);
        assert!(
            status == expected && error.to_string().contains(reason),
            "{error}"
        );
    }
    assert_eq!(harness.post(UNLOAD, &json!({"lora_name": "new"})).0, 404);
    assert_eq!(
        harness
            .request_for(CHAT, json!({"model": "pirate"}))
            .adapter,
        1
    );
    assert_eq!(harness.generator.adapters().list().len(), 2);
    assert!(unloaded.try_recv().is_err());
}

#[test]
fn a_replaced_adapter_gets_a_new_id_and_the_old_one_outlives_its_requests() {
    let (harness, unloaded) = with_adapters();
    harness.says([]);
    let request = body(COMPLETIONS, json!({"model": "pirate", "stream": true}));
    let stream = (harness.runtime).block_on(harness.send(COMPLETIONS, request.to_string()));
    assert!(matches!(harness.next_command(), Command::Submit(_, sent) if sent.adapter == 1));
    assert_eq!(harness.generator.adapters().in_use().waiting, ["pirate"]);

    let again = json!({"lora_name": "pirate", "lora_path": "new", "load_inplace": true});
    assert_eq!(harness.post_text(LOAD, again.to_string()).0, 200);
    harness.says([EOS]);
    assert_eq!(
        harness
            .request_for(CHAT, json!({"model": "pirate"}))
            .adapter,
        3
    );
    let unload = json!({"lora_name": "pirate"}).to_string();
    assert_eq!(harness.post_text(UNLOAD, unload).0, 200);
    assert_eq!(harness.post(COMPLETIONS, &request).0, 404);

    let next_unloaded = || unloaded.recv_timeout(Duration::from_secs(30)).unwrap();
    assert_eq!(next_unloaded(), 3);
    assert!(unloaded.try_recv().is_err());
    drop(stream);
    assert_eq!(next_unloaded(), 1);
}
