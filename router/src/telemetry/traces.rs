//! OTLP traces. A request's spans are written when it ends, so a token costs nothing.

use std::time::{Duration, Instant, SystemTime};

use axum::http::{HeaderMap, Uri};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span, SpanKind, Status, TraceContextExt, Tracer, TracerProvider};
use opentelemetry::{Context, KeyValue, TraceId};
use opentelemetry_http::HeaderExtractor;
use opentelemetry_otlp::tonic_types::transport::ClientTlsConfig;
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{self, SdkTracer, SdkTracerProvider, SpanData};

use super::Origin;
use super::summary::Summary;

const HTTP_PATH: &str = "/v1/traces";
const HTTP_PORT: u16 = 4318;
const FLUSH_TIME: Duration = Duration::from_secs(2);

pub(crate) struct Traces {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
    propagator: TraceContextPropagator,
}

impl Traces {
    /// Call within a Tokio runtime's context. Nothing connects until there is a span to send.
    pub(crate) fn export_to(endpoint: &str, service_name: &str) -> Result<Self, String> {
        let exporter = exporter(endpoint).map_err(|cause| {
            format!("--otlp-endpoint must be a URL such as http://localhost:4317: {cause}")
        })?;
        let service = Resource::builder().with_service_name(service_name.to_owned());
        let provider = SdkTracerProvider::builder()
            .with_resource(service.build())
            .with_batch_exporter(Reporting(exporter))
            .build();
        Ok(Self {
            tracer: provider.tracer("tgi-trtllm"),
            provider,
            propagator: TraceContextPropagator::new(),
        })
    }

    pub(crate) fn parent(&self, headers: &HeaderMap) -> Context {
        let propagator = &self.propagator;
        propagator.extract_with_context(&Context::new(), &HeaderExtractor(headers))
    }

    pub(super) fn record(&self, origin: &Origin, summary: &Summary) -> TraceId {
        let (now, wall_now) = (Instant::now(), SystemTime::now());
        let wall = |moment: Instant| wall_now - (now - moment);
        let request = self
            .tracer
            .span_builder(format!("POST {}", origin.route()))
            .with_kind(SpanKind::Server)
            .with_start_time(wall(origin.arrived))
            .with_attributes(attributes(origin, summary))
            .start_with_context(&self.tracer, &origin.trace);
        let context = origin.trace.with_span(request);
        let phases = [
            ("validation", Some(origin.arrived), summary.submitted),
            ("queue", summary.submitted, summary.started),
            ("prefill", summary.started, summary.first_token),
            ("decode", summary.first_token, None),
        ];
        for (name, start, end) in phases {
            let Some(start) = start else { break };
            let phase = self.tracer.span_builder(name).with_start_time(wall(start));
            let mut phase = phase.start_with_context(&self.tracer, &context);
            phase.end_with_timestamp(wall(end.unwrap_or(now)));
        }
        let request = context.span();
        if let Some(kind) = summary.failure {
            request.set_attribute(KeyValue::new("error.type", kind));
            request.set_status(Status::error(kind));
        }
        request.end_with_timestamp(wall_now);
        request.span_context().trace_id()
    }

    /// Sends what is left. It blocks, for a bounded time.
    pub(crate) fn shut_down(&self) {
        if let Err(error) = self.provider.shutdown_with_timeout(FLUSH_TIME) {
            tracing::warn!("The last traces were not sent: {error}");
        }
    }
}

/// gRPC, as in TGI, unless the URL or OpenTelemetry's own variables call for HTTP.
fn exporter(endpoint: &str) -> Result<SpanExporter, Box<dyn std::error::Error>> {
    let scheme = if endpoint.contains("://") {
        ""
    } else {
        "http://"
    };
    let endpoint = format!("{scheme}{}", endpoint.trim_end_matches('/'));
    let uri: Uri = endpoint.parse()?;
    let protocol = std::env::var("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
        .or_else(|_| std::env::var("OTEL_EXPORTER_OTLP_PROTOCOL"));
    let http = match protocol {
        Ok(protocol) => protocol.starts_with("http"),
        Err(_) => uri.path().ends_with(HTTP_PATH) || uri.port_u16() == Some(HTTP_PORT),
    };
    crate::tls::install_provider();
    let builder = SpanExporter::builder();
    Ok(if http {
        let url = format!("{}{HTTP_PATH}", endpoint.trim_end_matches(HTTP_PATH));
        builder.with_http().with_endpoint(url).build()?
    } else {
        let mut builder = builder.with_tonic().with_endpoint(endpoint);
        if uri.scheme_str() == Some("https") {
            builder = builder.with_tls_config(ClientTlsConfig::new().with_enabled_roots());
        }
        builder.build()?
    })
}

/// Logs a failed export, which the library would drop in silence.
#[derive(Debug)]
struct Reporting(SpanExporter);

impl trace::SpanExporter for Reporting {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        if let Err(error) = self.0.export(batch).await {
            tracing::warn!("Cannot send traces to --otlp-endpoint: {error}");
        }
        Ok(())
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.0.set_resource(resource);
    }
}

/// Named as in OpenTelemetry's conventions, where they have a name.
fn attributes(origin: &Origin, summary: &Summary) -> [KeyValue; 8] {
    let count = |name, count: u64| KeyValue::new(name, count as i64);
    [
        KeyValue::new("http.request.method", "POST"),
        KeyValue::new("http.route", origin.route().to_owned()),
        KeyValue::new("tgi.request_id", origin.id().to_owned()),
        KeyValue::new("tgi.outcome", summary.outcome()),
        count("tgi.sequences", summary.sequences.into()),
        count("gen_ai.usage.input_tokens", summary.prompt_tokens),
        count(
            "gen_ai.usage.cache_read.input_tokens",
            summary.cached_tokens,
        ),
        count("gen_ai.usage.output_tokens", summary.generated_tokens),
    ]
}
