//! One log for Rust and Python, on standard error, as text or as a JSON object a line.

use std::io::IsTerminal;
use std::time::Duration;

use opentelemetry::TraceId;
use tracing::level_filters::LevelFilter;
use tracing::{Level, event};
use tracing_subscriber::EnvFilter;

use super::Origin;
use super::summary::{Summary, Timings};

/// `level` is a level's name, or directives such as `info,request=off`, as in TGI's `LOG_LEVEL`.
/// Only the first call has an effect.
pub fn init_logging(json: bool, level: Option<&str>) -> Result<(), String> {
    let subscriber = tracing_subscriber::fmt()
        .with_env_filter(filter(level.unwrap_or_default())?)
        .with_writer(std::io::stderr)
        // Reporting a closed standard error on standard error would panic.
        .log_internal_errors(false);
    let _ = if json {
        subscriber.json().flatten_event(true).try_init()
    } else {
        let colour = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
        subscriber.with_ansi(colour).with_target(false).try_init()
    };
    Ok(())
}

fn filter(level: &str) -> Result<EnvFilter, String> {
    let lowered = level.trim().to_ascii_lowercase();
    let directives = match lowered.as_str() {
        "" => "info",
        "warning" => "warn",
        "critical" | "fatal" => "error",
        other => other,
    };
    let mistake =
        || format!("LOG_LEVEL is {level:?}. Set it to trace, debug, info, warn, error or off.");
    // A lone unknown word would be read as a module's name, and silence everything else.
    if !directives.contains(['=', ',']) && directives.parse::<LevelFilter>().is_err() {
        return Err(mistake());
    }
    // These libraries would log prompts and headers at their lower levels.
    let quiet = "info,tokenizers=error,h2=warn,hyper=warn,hyper_util=warn,reqwest=warn";
    EnvFilter::try_new(format!("{quiet},{directives}")).map_err(|_| mistake())
}

/// Writes a record of Python's `logging`, whose levels are numbers.
pub fn log(level: u32, logger: &str, message: &str) {
    macro_rules! write_at {
        ($level:expr) => {
            if logger.starts_with("tgi_trtllm") {
                event!(target: "python", $level, "{message}")
            } else {
                event!(target: "python", $level, logger, "{message}")
            }
        };
    }
    match level {
        40.. => write_at!(Level::ERROR),
        30.. => write_at!(Level::WARN),
        20.. => write_at!(Level::INFO),
        _ => write_at!(Level::DEBUG),
    }
}

/// The one line of a generating request. It holds no text from the prompt or the answer.
pub(super) fn log_request(
    origin: &Origin,
    summary: &Summary,
    timings: &Timings,
    trace_id: Option<TraceId>,
) {
    let first_token = summary.first_token.map(|moment| moment - origin.arrived);
    macro_rules! write_at {
        ($level:expr) => {
            event!(
                target: "request",
                $level,
                request_id = origin.id(),
                route = origin.route(),
                outcome = summary.outcome(),
                sequences = summary.sequences,
                prompt_tokens = summary.prompt_tokens,
                cached_tokens = summary.cached_tokens,
                generated_tokens = summary.generated_tokens,
                queue_ms = milliseconds(timings.queue),
                first_token_ms = first_token.map(milliseconds),
                total_ms = milliseconds(timings.total),
                trace_id = trace_id.map(tracing::field::display),
                reason = summary.reason.as_deref(),
                error = summary.backend_error.as_deref(),
                "Request"
            )
        };
    }
    match summary.backend_error {
        Some(_) => write_at!(Level::ERROR),
        None => write_at!(Level::INFO),
    }
}

fn milliseconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}
