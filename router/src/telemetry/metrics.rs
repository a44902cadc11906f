//! Prometheus metrics. TGI's keep their names, which have no unit or `_total` suffix.

use prometheus::core::Collector;
use prometheus::{
    Gauge, Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts, Registry, TextEncoder,
};
use tgi_trtllm_bridge::Stats;

use super::summary::{CANCELLED, Summary, Timings};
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
    pub(crate) fn render(&self, ready: bool, backend: Option<(Stats, &Admission)>) -> String {
        let now = Definitions::default();
        now.gauge("tgi_ready", "1 while new requests are taken", ready.into());
        if let Some((stats, admission)) = backend {
            define_backend(&now, &stats, admission);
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
        .set(stats.kv_tokens_used as f64 / stats.kv_tokens_total.max(1) as f64);
    now.counter("tgi_preemptions_total", "Sequences set aside for lack of KV cache")
        .inc_by(stats.preemptions);
    // A step that fails ends the process, so every step counted is a success.
    for name in ["tgi_batch_inference_count", "tgi_batch_inference_success"] {
        let steps = now.counters(name, "Steps of the backend", &["method"]);
        steps.with_label_values(&["prefill"]).inc_by(stats.prefill_steps);
        steps.with_label_values(&["decode"]).inc_by(stats.decode_steps);
    }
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
