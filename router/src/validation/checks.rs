//! Checks of one field, each with its error message.

use std::fmt::Display;
use std::ops::RangeInclusive;

use tgi_trtllm_bridge::{Limits, TokenId};

use crate::Error;

pub(super) fn needs(field: &'static str, used: bool, available: bool) -> Result<(), Error> {
    if used && !available {
        let problem = "is not supported by the backend that this server runs; leave it out";
        return Err(Error::invalid(field, problem));
    }
    Ok(())
}

pub(super) fn in_range<T: PartialOrd + Display>(
    field: &'static str,
    value: T,
    range: &RangeInclusive<T>,
) -> Result<(), Error> {
    if !range.contains(&value) {
        let (least, most) = (range.start(), range.end());
        let problem = format!("must be between {least} and {most}, not {value}");
        return Err(Error::invalid(field, problem));
    }
    Ok(())
}

pub(super) fn at_most(
    field: &'static str,
    count: usize,
    limit: usize,
    what: &str,
) -> Result<(), Error> {
    if count > limit {
        let problem = format!("has {count} {what}, and the limit is {limit}");
        return Err(Error::invalid(field, problem));
    }
    Ok(())
}

pub(super) fn check_ids(
    field: &'static str,
    mut ids: impl Iterator<Item = TokenId>,
    limits: Limits,
) -> Result<(), Error> {
    let size = limits.vocab_size;
    match ids.find(|&id| id >= size) {
        Some(id) => {
            let problem = format!(
                "has the token id {id}, but this model's ids are below {size}, so it is out of vocabulary"
            );
            Err(Error::invalid(field, problem))
        }
        None => Ok(()),
    }
}
