//! A response's id, and those of its items, which say where in the store to find them.

use std::fmt;

use serde::{Serialize, Serializer};

use crate::{Error, ErrorKind};

const DIGITS: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ResponseId(u128);

impl ResponseId {
    /// Whoever knows an id can read its conversation, so no other id may give it away.
    pub(super) fn new() -> Result<Self, Error> {
        let mut bytes = [0; 16];
        let failed = |cause| Error::new(ErrorKind::Internal, format!("No random id: {cause}"));
        getrandom::fill(&mut bytes).map_err(failed)?;
        Ok(Self(u128::from_le_bytes(bytes)))
    }

    pub(super) fn parse(id: &str) -> Option<Self> {
        Self::from_digits(id.strip_prefix("resp_")?)
    }

    pub(super) fn item(self, prefix: &str, index: usize) -> String {
        format!("{prefix}_{:0DIGITS$x}{index:x}", self.0)
    }

    /// The response that an item is from, and its place in the output.
    pub(super) fn parse_item(id: &str) -> Option<(Self, usize)> {
        let (response, index) = id.split_once('_')?.1.split_at_checked(DIGITS)?;
        Some((
            Self::from_digits(response)?,
            usize::from_str_radix(index, 16).ok()?,
        ))
    }

    fn from_digits(digits: &str) -> Option<Self> {
        u128::from_str_radix(digits, 16).ok().map(Self)
    }
}

impl fmt::Display for ResponseId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "resp_{:0DIGITS$x}", self.0)
    }
}

impl Serialize for ResponseId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
