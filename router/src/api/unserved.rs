//! Routes that vLLM or OpenAI have and this server lacks.

use crate::{Error, ErrorKind};

/// What to do instead, and how the paths end.
const UNSERVED: [(&str, &[&str]); 5] = [
    (
        "Only text generation is served",
        &[
            "/embeddings",
            "/pooling",
            "/classify",
            "/score",
            "/rerank",
            "/transcriptions",
            "/translations",
        ],
    ),
    (
        "Send a request for each conversation; they are batched anyway",
        &["/chat/completions/batch"],
    ),
    ("Close the request's connection", &["/cancel"]),
    ("`/chat_tokenize` shows a chat's prompt", &["/render"]),
    (
        "See `/info` and `/metrics`",
        &["/version", "/load", "/tokenizer_info"],
    ),
];

pub(crate) fn no_route(path: &str) -> Error {
    let known = UNSERVED.iter().find_map(|(instead, ends)| {
        let end = ends.iter().find(|end| path.ends_with(**end))?;
        Some(format!("`{end}` is not supported. {instead}"))
    });
    let message = known.unwrap_or_else(|| "No such route. /docs lists them".into());
    Error::new(ErrorKind::NotFound, message)
}
