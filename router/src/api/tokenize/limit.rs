//! `--max-tokenize-tokens`.

use crate::{Error, Model};

pub(super) fn check_count(model: &Model, count: usize) -> Result<(), Error> {
    let limit = model.config.limits.max_tokenize_tokens as usize;
    if limit > 0 && count > limit {
        let problem = format!(
            "is {count}, but this route's maximum context length is {limit} tokens \
             (--max-tokenize-tokens)"
        );
        return Err(Error::invalid("input_tokens", problem));
    }
    Ok(())
}
