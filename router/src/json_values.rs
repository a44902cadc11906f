//! Counts the values in JSON text before it is parsed. A value can take two bytes as text, and
//! hundreds once it is parsed and copied into a chat template, so a limit on bytes is not enough.

use memchr::memchr2;

/// A context of a million tokens holds about 200,000 values as tools, and fewer as messages.
const MAX_VALUES: usize = 1 << 18;

/// Past a count that is always allowed, each one needs so many bytes of text. That keeps the
/// parsed form in proportion to the text. Real tools and messages are far less dense.
struct Density {
    always: usize,
    bytes_each: usize,
}

const VALUES: Density = Density {
    always: 1 << 16,
    bytes_each: 16,
};
const CONTAINERS: Density = Density {
    always: 1 << 15,
    bytes_each: 48,
};

/// Fields of a request that hold token ids by the million, and store them compactly.
const ID_FIELDS: [&[u8]; 4] = [b"prompt", b"logit_bias", b"allowed_token_ids", b"tokens"];

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct JsonValues {
    bytes: usize,
    /// Arrays and objects.
    containers: usize,
    /// The containers, and each item after the first in one.
    pub(crate) all: usize,
}

impl JsonValues {
    /// The items of a request's own [`ID_FIELDS`] are free.
    pub(crate) fn in_request(json: &[u8]) -> Self {
        let mut values = Self::default();
        values.add(json, &ID_FIELDS);
        values
    }

    /// Takes any text: a parser builds values until it meets a mistake.
    pub(crate) fn add_text(&mut self, json: &str) {
        self.add(json.as_bytes(), &[]);
    }

    /// The error completes "The body has ...".
    pub(crate) fn check(self) -> Result<(), String> {
        let Self { bytes, all, .. } = self;
        if all > MAX_VALUES {
            return Err(format!("{all} JSON values, and the limit is {MAX_VALUES}"));
        }
        for (count, what, Density { always, bytes_each }) in [
            (all, "JSON values", VALUES),
            (self.containers, "arrays and objects", CONTAINERS),
        ] {
            if count > always.max(bytes / bytes_each) {
                return Err(format!(
                    "{count} {what} in {bytes} bytes, and the limit is {always}, \
                     or one for each {bytes_each} bytes if that is more"
                ));
            }
        }
        Ok(())
    }

    fn add(&mut self, mut json: &[u8], free_fields: &[&[u8]]) {
        self.bytes += json.len();
        let (mut string, mut is_free, mut depth) = (&json[..0], false, 0_usize);
        while let Some((byte, rest)) = json.split_first() {
            json = rest;
            match byte {
                b'"' => (string, json) = split_string(json),
                b':' if depth == 1 => is_free = free_fields.contains(&string),
                b'[' | b'{' => {
                    depth += 1;
                    self.containers += 1;
                    self.all += 1;
                }
                b']' | b'}' => depth = depth.saturating_sub(1),
                b',' if depth == 1 || !is_free => self.all += 1,
                _ => {}
            }
        }
    }
}

/// The inside of a string that has just opened, and what follows it.
fn split_string(json: &[u8]) -> (&[u8], &[u8]) {
    let mut index = 0;
    while let Some(plain) = json
        .get(index..)
        .and_then(|rest| memchr2(b'"', b'\\', rest))
    {
        index += plain;
        if json[index] == b'"' {
            return (&json[..index], &json[index + 1..]);
        }
        index += 2;
    }
    (json, &[])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strings_and_token_ids_are_not_counted() {
        for (json, containers, all) in [
            (r#"{"a": [1, 2, {}], "b": 3}"#, 3, 6),
            (r#"{"a": "[,\"{,\\", "b": [0, 0]}"#, 2, 4),
            (r#"{"prompt": [[1, 2], [3, 4]], "b": [0, 0]}"#, 5, 7),
            (r#"{"a": {"prompt": [1, 2, 3]}}"#, 3, 5),
            (r#"{"a": "prompt", "b": ["prompt", 1]}"#, 2, 4),
            (r#"]]{"a": [0, "\"#, 2, 3),
        ] {
            let found = JsonValues::in_request(json.as_bytes());
            assert_eq!((found.containers, found.all), (containers, all), "{json}");
        }
        let mut found = JsonValues::default();
        found.add_text(r#"{"prompt": [1, 2]}"#);
        assert_eq!(found.all, 3);
    }
}
