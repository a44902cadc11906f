//! Resolves sampling options against the model's defaults and the backend's abilities.

use tgi_trtllm_bridge::{
    Capabilities, PARAMETERS, ParameterKind, Ready, Sampling, SamplingOptions,
};

use super::checks::{in_range, needs};
use crate::Error;
use crate::config::TEMPERATURES;

/// Dividing logits by less than this overflows, and the sample is the likeliest token anyway.
const GREEDY_BELOW: f32 = 1e-5;

/// A request's value must be valid and supported. A default that is not is passed over, since the
/// client did not ask for it. The seed is left for each request to fill.
pub(super) fn resolve(
    asked: &SamplingOptions,
    defaults: &SamplingOptions,
    backend: &Ready,
) -> Result<Sampling, Error> {
    let can = &backend.capabilities;
    let temperature = temperature(asked, defaults, can)?;
    let greedy = temperature == 0.0;
    let mut defaults = Some(*defaults).filter(|_| !greedy).unwrap_or_default();
    // A `top_p` of 0 means greedy, which only the request decides.
    defaults.top_p = defaults.top_p.filter(|&mass| mass > 0.0);
    needs("seed", asked.seed.is_some() && !greedy, can.has("seed"))?;
    let mut sampling = Sampling {
        temperature,
        top_k: top_k(asked.top_k, defaults.top_k, greedy, backend)?,
        ..Sampling::default()
    };
    for parameter in PARAMETERS {
        let value = (parameter.get)(asked);
        if let Some(value) = value {
            in_range(parameter.name, value, &parameter.range)?;
        }
        // No filter changes a greedy answer, so then any backend honours it.
        if greedy && parameter.kind == ParameterKind::Filter {
            continue;
        }
        let supported = can.has(parameter.capability);
        let is_on = value.is_some_and(|value| value != parameter.off);
        needs(parameter.name, is_on, supported)?;
        let usable = |default: &f32| {
            parameter.model_default && supported && parameter.range.contains(default)
        };
        if let Some(value) = value.or((parameter.get)(&defaults).filter(usable)) {
            (parameter.set)(&mut sampling, value);
        }
    }
    Ok(sampling)
}

/// For a request that has a grammar, or may get one later. Again a default is passed over.
pub(super) fn fit_to_grammar(
    sampling: &mut Sampling,
    asked: &SamplingOptions,
    can: &Capabilities,
) -> Result<(), Error> {
    if !can.grammar_excludes_typical_p {
        return Ok(());
    }
    if sampling.typical_p < 1.0 && asked.typical_p.is_some() {
        let problem = "cannot be combined with structured output, or a forced or strict tool \
                       call, on this backend";
        return Err(Error::invalid("typical_p", problem));
    }
    sampling.typical_p = 1.0;
    Ok(())
}

/// 0 for every way of asking for the likeliest token.
fn temperature(
    asked: &SamplingOptions,
    defaults: &SamplingOptions,
    can: &Capabilities,
) -> Result<f32, Error> {
    let default = defaults
        .temperature
        .filter(|value| TEMPERATURES.contains(value));
    let temperature = asked.temperature.or(default).unwrap_or(1.0);
    in_range("temperature", temperature, &TEMPERATURES)?;
    if temperature < GREEDY_BELOW || asked.top_p == Some(0.0) || asked.top_k == Some(1) {
        return Ok(0.0);
    }
    if can.has("sampling") {
        return Ok(temperature);
    }
    let asks_to_sample = (asked.temperature.map(|_| "temperature"))
        .or(asked.active_filter())
        .or(asked.do_sample.then_some("do_sample"));
    match asks_to_sample {
        Some(name) => {
            let problem = "asks for sampling, but this backend only decodes greedily";
            Err(Error::invalid(name, problem))
        }
        None => Ok(0.0),
    }
}

fn top_k(
    asked: Option<i64>,
    default: Option<i64>,
    greedy: bool,
    backend: &Ready,
) -> Result<u32, Error> {
    let most = backend.capabilities.max_top_k.unwrap_or(u32::MAX);
    let narrowing = |count: i64| {
        let count = u32::try_from(count).ok();
        count.filter(|&count| !greedy && count < backend.limits.vocab_size)
    };
    let Some(count) = asked else {
        let default = default.and_then(narrowing);
        return Ok(default.filter(|&count| count <= most).unwrap_or(0));
    };
    if count < -1 {
        let problem = format!("must be positive, or 0 or -1 for no limit, not {count}");
        return Err(Error::invalid("top_k", problem));
    }
    let count = narrowing(count).unwrap_or(0);
    in_range("top_k", count, &(0..=most))?;
    Ok(count)
}
