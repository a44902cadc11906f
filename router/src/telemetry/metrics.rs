//! Prometheus metrics. TGI's keep their names, which have no unit or `_total` suffix.

use std::time::UNIX_EPOCH;

use prometheus::core::Collector;
use prometheus::{
    Gauge, Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts, Registry, TextEncoder,
};
use tgi_trtllm_bridge::Stats;

use super::summary::{CANCELLED, Summary, Timings};
use crate::adapters::AdapterUse;
use crate::admission::Admission;

/// Known from the start, so that `increase()` sees the first failure of each kind.
const COMMON_FAILURES: [&str; 5] = [
    "validation",
    "template",
    "overloaded",
    "generation",
    "incomplete",
];

pub(crate) struct Metrics {
    registry: Registry,
    responses: IntCounterVec,
    pub(super) requests: RequestMetrics,
    pub(super) sequences: SequenceMetrics,
}

pub(super) struct RequestMetrics {
    pub(super) count: IntCounter,
    success: IntCounter,
    failure: IntCounterVec,
    cancelled: IntCounter,
    total: Histogram,
    validation: Histogram,
    queue: Histogram,
    inference: Histogram,
}

pub(super) struct SequenceMetrics {
    pub(super) input_length: Histogram,
    pub(super) max_new_tokens: Histogram,
    pub(super) generated_tokens: Histogram,
    pub(super) skipped_tokens: Histogram,
    pub(super) mean_time_per_token: Histogram,
    pub(super) first_token: Histogram,
    pub(super) prefill: Histogram,
    pub(super) inter_token: Histogram,
    pub(super) prompt_total: IntCounter,
    pub(super) cached_total: IntCounter,
    pub(super) generated_total: IntCounter,
    pub(super) drafted_total: IntCounter,
    pub(super) accepted_total: IntCounter,
}

impl Default for Metrics {
    fn default() -> Self {
        let new = Definitions::default();
        Self {
            responses: new.counters(
                "tgi_http_responses_total",
                "HTTP responses",
                &["route", "status"],
            ),
            requests: RequestMetrics::define(&new),
            sequences: SequenceMetrics::define(&new),
            registry: new.0,
        }
    }
}

impl Metrics {
    pub(crate) fn count_response(&self, route: &str, status: &str) {
        self.responses.with_label_values(&[route, status]).inc();
    }

    /// The text format. `backend` is `None` while the model loads.
    pub(crate) fn render(
        &self,
        ready: bool,
        backend: Option<(Stats, &Admission, AdapterUse)>,
    ) -> String {
        let now = Definitions::default();
        now.gauge("tgi_ready", "1 while new requests are taken", ready.into());
        if let Some((stats, admission, adapters)) = backend {
            define_backend(&now, &stats, admission);
            define_for_gateway(&now, &stats, &adapters);
        }
        let mut families = self.registry.gather();
        families.extend(now.0.gather());
        families.extend(self.sequences.as_batch_durations());
        let text = TextEncoder::new().encode_to_string(&families);
        text.unwrap_or_default()
    }
}

impl RequestMetrics {
    #[rustfmt::skip]
    fn define(new: &Definitions) -> Self {
        let failure = new.counters("tgi_request_failure", "Requests refused or failed", &["err"]);
        for kind in COMMON_FAILURES {
            failure.with_label_values(&[kind]);
        }
        Self {
            count: new.counter("tgi_request_count", "Generating requests received"),
            success: new.counter("tgi_request_success", "Requests answered in full"),
            failure,
            cancelled: new.counter("tgi_request_cancelled_total", "Requests whose client left"),
            total: new.seconds("tgi_request_duration", "From arrival to the last token"),
            validation: new.seconds("tgi_request_validation_duration", "Until submitted"),
            queue: new.seconds("tgi_request_queue_duration", "Waiting for the backend"),
            inference: new.seconds("tgi_request_inference_duration", "In the backend's batch"),
        }
    }

    pub(super) fn record(&self, summary: &Summary, timings: &Timings) {
        if let Some(kind) = summary.failure {
            self.failure.with_label_values(&[kind]).inc();
        } else if summary.outcome() == CANCELLED {
            self.cancelled.inc();
        } else {
            self.success.inc();
            self.total.observe(timings.total.as_secs_f64());
            self.validation.observe(timings.validation.as_secs_f64());
            self.queue.observe(timings.queue.as_secs_f64());
            self.inference.observe(timings.inference.as_secs_f64());
        }
    }
}

impl SequenceMetrics {
    #[rustfmt::skip]
    fn define(new: &Definitions) -> Self {
        Self {
            input_length: new.tokens("tgi_request_input_length", "Prompt tokens"),
            max_new_tokens: new.tokens("tgi_request_max_new_tokens", "Tokens allowed"),
            generated_tokens: new.tokens("tgi_request_generated_tokens", "Tokens generated"),
            skipped_tokens: new.tokens("tgi_request_skipped_tokens", "Drafts accepted in a step"),
            mean_time_per_token: new.seconds(
                "tgi_request_mean_time_per_token_duration", "Inference time over tokens generated",
            ),
            first_token: new.seconds("tgi_time_to_first_token_seconds", "From arrival"),
            prefill: new.seconds("tgi_prefill_seconds", "From leaving the queue to a first token"),
            inter_token: new.seconds("tgi_inter_token_latency_seconds", "Between two updates"),
            prompt_total: new.counter("tgi_prompt_tokens_total", "Prompt tokens read"),
            cached_total: new.counter("tgi_prefix_cache_hit_tokens_total", "Prompt tokens reused"),
            generated_total: new.counter("tgi_generated_tokens_total", "Tokens generated"),
            drafted_total: new.counter("tgi_draft_tokens_total", "Draft tokens checked"),
            accepted_total: new.counter("tgi_draft_accepted_tokens_total", "Draft tokens accepted"),
        }
    }

    /// TGI's dashboard reads its first-token and per-token latencies from these two families.
    /// One step here mixes prefill and decode, so they hold what each sequence saw of its steps.
    fn as_batch_durations(&self) -> Vec<prometheus::proto::MetricFamily> {
        let mut series = Vec::new();
        for (method, histogram) in [("prefill", &self.prefill), ("decode", &self.inter_token)] {
            let mut label = prometheus::proto::LabelPair::default();
            label.set_name("method".into());
            label.set_value(method.into());
            let mut metric = prometheus::core::Metric::metric(histogram);
            metric.set_label(vec![label]);
            series.push(metric);
        }
        let names = ["tgi_batch_inference_duration", "tgi_batch_forward_duration"];
        let families = names.map(|name| {
            let mut family = prometheus::proto::MetricFamily::default();
            family.set_name(name.into());
            family.set_help("Prefill and decode time, as each sequence saw it".into());
            family.set_field_type(prometheus::proto::MetricType::HISTOGRAM);
            family.set_metric(series.clone());
            family
        });
        families.into()
    }
}

#[rustfmt::skip]
fn define_backend(now: &Definitions, stats: &Stats, admission: &Admission) {
    let admitted = admission.admitted() as u64;
    now.gauge("tgi_admitted_sequences", "Counted against the limit", admitted);
    now.gauge("tgi_max_concurrent_requests", "The limit", admission.limit().into());
    now.gauge("tgi_queue_size", "Sequences waiting for the batch", stats.waiting);
    now.gauge("tgi_batch_current_size", "Sequences running", stats.running);
    now.gauge("tgi_batch_current_max_tokens", "KV cache in use", stats.kv_tokens_used);
    now.gauge("tgi_batch_max_total_tokens", "KV cache size", stats.kv_tokens_total);
    now.add(Gauge::new("tgi_kv_cache_usage_ratio", "KV cache in use, from 0 to 1"))
        .set(cache_usage(stats));
    now.gauge("tgi_host_cache_tokens", "Host tier of the prefix cache in use", stats.host_tokens_used);
    now.gauge("tgi_host_cache_max_tokens", "Host tier's size", stats.host_tokens_total);
    now.counter("tgi_host_cache_restored_tokens_total", "Tokens copied back from the host tier")
        .inc_by(stats.host_tokens_restored);
    now.counter("tgi_preemptions_total", "Sequences set aside for lack of KV cache")
        .inc_by(stats.preemptions);
    // A step that fails ends the process, so every step counted is a success.
    for name in ["tgi_batch_inference_count", "tgi_batch_inference_success"] {
        let steps = now.counters(name, "Steps of the backend", &["method"]);
        steps.with_label_values(&["prefill"]).inc_by(stats.prefill_steps);
        steps.with_label_values(&["decode"]).inc_by(stats.decode_steps);
    }
}

/// The model server protocol of Kubernetes' inference gateway. Its endpoint picker reads vLLM's
/// names unless it is told others, and reports an error for any that is missing.
#[rustfmt::skip]
fn define_for_gateway(now: &Definitions, stats: &Stats, adapters: &AdapterUse) {
    now.gauge("vllm:num_requests_waiting", "Sequences waiting for the batch", stats.waiting);
    now.gauge("vllm:num_requests_running", "Sequences running", stats.running);
    now.add(Gauge::new("vllm:kv_cache_usage_perc", "KV cache in use, from 0 to 1"))
        .set(cache_usage(stats));
    // The picker takes an empty label for unknown, and 0 for a size.
    let known = |count: Option<u64>| count.map(|count| count.to_string()).unwrap_or_default();
    let cache = Opts::new("vllm:cache_config_info", "The KV cache's pages")
        .const_label("block_size", known(Some(stats.kv_block_size).filter(|&size| size > 0)))
        .const_label("num_gpu_blocks", known(stats.kv_tokens_total.checked_div(stats.kv_block_size)));
    now.add(Gauge::with_opts(cache)).set(1.0);
    let lora = Opts::new("vllm:lora_requests_info", "Adapters with requests, as of this Unix time")
        .const_label("max_lora", adapters.max_loras.to_string())
        .const_label("running_lora_adapters", adapters.running.join(","))
        .const_label("waiting_lora_adapters", adapters.waiting.join(","));
    now.add(Gauge::with_opts(lora)).set(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64());
}

fn cache_usage(stats: &Stats) -> f64 {
    stats.kv_tokens_used as f64 / stats.kv_tokens_total.max(1) as f64
}

/// Defines metrics and registers them.
#[derive(Default)]
struct Definitions(Registry);

impl Definitions {
    fn add<M: Collector + Clone + 'static>(&self, metric: prometheus::Result<M>) -> M {
        let metric = metric.expect("metric names in this file are valid");
        let registered = self.0.register(Box::new(metric.clone()));
        registered.expect("metric names in this file are distinct");
        metric
    }

    fn counter(&self, name: &str, help: &str) -> IntCounter {
        self.add(IntCounter::new(name, help))
    }

    fn counters(&self, name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
        self.add(IntCounterVec::new(Opts::new(name, help), labels))
    }

    fn gauge(&self, name: &str, help: &str, value: u64) {
        self.add(Gauge::new(name, help)).set(value as f64);
    }

    /// TGI's buckets, so that old and new replicas add up, and five more, to reach 18 minutes.
    fn seconds(&self, name: &str, help: &str) -> Histogram {
        let bounds = std::iter::successors(Some(0.0001), |bound| Some(bound * 1.5));
        self.histogram(name, help, bounds.skip(1).take(40).collect())
    }

    /// 0, 1, 2, 3, 4, 6, 8, 12 and so on. Equal steps would put most of a long context in one.
    fn tokens(&self, name: &str, help: &str) -> Histogram {
        let steps = (0..20).flat_map(|power| [2 << power, 3 << power]);
        let bounds = [0, 1]
            .into_iter()
            .chain(steps)
            .map(|bound: u32| bound.into());
        self.histogram(name, help, bounds.collect())
    }

    fn histogram(&self, name: &str, help: &str, bounds: Vec<f64>) -> Histogram {
        let options = HistogramOpts::new(name, help).buckets(bounds);
        self.add(Histogram::with_opts(options))
    }
}
