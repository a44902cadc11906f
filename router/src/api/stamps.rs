//! The id and the creation time that responses carry.

/// A fresh id such as `chatcmpl-` and 32 hexadecimal digits.
pub(super) fn unique_id(prefix: &str) -> String {
    format!("{prefix}{:032x}", fastrand::u128(..))
}

pub(super) fn unix_time() -> u64 {
    let since = std::time::UNIX_EPOCH.elapsed();
    since.map_or(0, |duration| duration.as_secs())
}
