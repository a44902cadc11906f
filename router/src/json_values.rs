//! Counts the values in JSON text before it is parsed. A value can take two bytes as text, and
//! hundreds once it is parsed and copied into a chat template, so a limit on bytes is not enough.

/// A context of a million tokens holds about 200,000 values as tools, and fewer as messages.
pub(crate) const MAX_JSON_VALUES: usize = 1 << 18;

/// Fields of a request that hold token ids by the million, and store them compactly.
const ID_FIELDS: [&[u8]; 2] = [b"prompt", b"logit_bias"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct JsonValues {
    /// Arrays and objects.
    pub(crate) containers: usize,
    /// The containers, and each item after the first in one.
    pub(crate) all: usize,
}

impl JsonValues {
    /// Takes any bytes: a parser builds values until it meets a mistake.
    pub(crate) fn in_text(json: &[u8]) -> Self {
        Self::count(json, &[])
    }

    /// As `in_text`, but the items of a request's own `prompt` and `logit_bias` are free.
    pub(crate) fn in_request(json: &[u8]) -> Self {
        Self::count(json, &ID_FIELDS)
    }

    fn count(mut json: &[u8], free_fields: &[&[u8]]) -> Self {
        let (mut found, mut depth) = (Self::default(), 0_usize);
        let (mut string, mut is_free) = (&json[..0], false);
        while let Some((byte, rest)) = json.split_first() {
            json = rest;
            match byte {
                b'"' => (string, json) = split_string(json),
                b':' if depth == 1 => is_free = free_fields.contains(&string),
                b'[' | b'{' => {
                    depth += 1;
                    found.containers += 1;
                }
                b']' | b'}' => depth = depth.saturating_sub(1),
                b',' if depth == 1 || !is_free => found.all += 1,
                _ => {}
            }
        }
        found.all += found.containers;
        found
    }
}

/// The inside of a string that has just opened, and what follows it.
fn split_string(json: &[u8]) -> (&[u8], &[u8]) {
    let mut index = 0;
    while let Some(&byte) = json.get(index) {
        if byte == b'"' {
            return (&json[..index], &json[index + 1..]);
        }
        index += if byte == b'\\' { 2 } else { 1 };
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
            assert_eq!(found, JsonValues { containers, all }, "{json}");
        }
        assert_eq!(JsonValues::in_text(br#"{"prompt": [1, 2]}"#).all, 3);
    }
}
