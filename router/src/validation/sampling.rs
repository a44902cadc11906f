//! Resolves sampling options against the model's defaults and the backend's abilities.

use std::ops::RangeInclusive;

use tgi_trtllm_bridge::{Capabilities, Ready, Sampling};

use super::checks::{in_range, needs};
use crate::{Error, SamplingDefaults, SamplingOptions};

/// Dividing logits by less than this overflows, and the draw is the likeliest token anyway.
const GREEDY_BELOW: f32 = 1e-5;

/// An option that is a number.
struct Parameter {
    name: &'static str,
    range: RangeInclusive<f32>,
    /// The value at which it does nothing, which every backend honours.
    off: f32,
    available: bool,
}

impl Parameter {
    /// The request's value must be right. A default that is not is passed over, since the client
    /// did not ask for it.
    fn resolve(&self, asked: Option<f32>, default: Option<f32>) -> Result<f32, Error> {
        let Some(value) = asked else {
            let usable = |value: &f32| self.available && self.range.contains(value);
            return Ok(default.filter(usable).unwrap_or(self.off));
        };
        in_range(self.name, value, &self.range)?;
        needs(self.name, value != self.off, self.available)?;
        Ok(value)
    }
}

/// The seed is left for each request to fill.
pub(super) fn resolve(
    asked: &SamplingOptions,
    defaults: &SamplingDefaults,
    backend: &Ready,
) -> Result<Sampling, Error> {
    let can = &backend.capabilities;
    let temperature = temperature(asked, defaults, can)?;
    let greedy = temperature == 0.0;
    let defaults = Some(*defaults).filter(|_| !greedy).unwrap_or_default();
    let parameter = |name, range, off, available| Parameter {
        name,
        range,
        off,
        available,
    };
    // No filter changes a greedy answer, so then any backend honours them.
    let filter = |name, range, off, available, asked, default| {
        let value = parameter(name, range, off, available || greedy).resolve(asked, default)?;
        Ok::<_, Error>(if greedy { off } else { value })
    };
    let additive =
        |name, asked| parameter(name, -2.0..=2.0, 0.0, can.penalties).resolve(asked, None);
    needs("seed", asked.seed.is_some() && !greedy, can.seed)?;
    Ok(Sampling {
        temperature,
        top_k: top_k(asked.top_k, defaults.top_k, greedy, backend)?,
        top_p: filter(
            "top_p",
            0.0..=1.0,
            1.0,
            true,
            asked.top_p,
            defaults.top_p.filter(|&mass| mass > 0.0),
        )?,
        min_p: filter(
            "min_p",
            0.0..=1.0,
            0.0,
            can.min_p,
            asked.min_p,
            defaults.min_p,
        )?,
        typical_p: filter(
            "typical_p",
            0.001..=1.0,
            1.0,
            can.typical_p,
            asked.typical_p,
            defaults.typical_p,
        )?,
        repetition_penalty: parameter("repetition_penalty", 0.001..=1000.0, 1.0, can.penalties)
            .resolve(asked.repetition_penalty, defaults.repetition_penalty)?,
        frequency_penalty: additive("frequency_penalty", asked.frequency_penalty)?,
        presence_penalty: additive("presence_penalty", asked.presence_penalty)?,
        seed: 0,
    })
}

/// 0 for every way of asking for the likeliest token.
fn temperature(
    asked: &SamplingOptions,
    defaults: &SamplingDefaults,
    can: &Capabilities,
) -> Result<f32, Error> {
    let range = 0.0..=1000.0;
    let default = defaults.temperature.filter(|value| range.contains(value));
    let temperature = asked.temperature.or(default).unwrap_or(1.0);
    in_range("temperature", temperature, &range)?;
    if temperature < GREEDY_BELOW || asked.top_p == Some(0.0) || asked.top_k == Some(1) {
        return Ok(0.0);
    }
    if can.sampling {
        return Ok(temperature);
    }
    let options = [
        ("temperature", asked.temperature.is_some()),
        ("top_k", asked.top_k.is_some_and(|count| count > 0)),
        ("top_p", asked.top_p.is_some_and(|mass| mass < 1.0)),
        ("min_p", asked.min_p.is_some_and(|share| share > 0.0)),
        ("typical_p", asked.typical_p.is_some_and(|mass| mass < 1.0)),
        ("do_sample", asked.do_sample),
    ];
    match options.into_iter().find(|&(_, set)| set) {
        Some((name, _)) => {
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
