//! OpenAI's `allowed_tools`, which chat and Responses requests both have.

use std::collections::HashSet;

use tgi_trtllm_chat::Tool;

use crate::Error;

/// Removes from `tools` those that are not named in `allowed`.
pub(super) fn keep_allowed<'a>(
    tools: &mut Vec<Tool>,
    allowed: impl IntoIterator<Item = &'a String>,
) -> Result<(), Error> {
    let mut names: HashSet<_> = allowed.into_iter().collect();
    tools.retain(|tool| names.remove(&tool.name));
    if !names.is_empty() {
        let problem = "allows a tool that is not in `tools`";
        return Err(Error::invalid("tool_choice", problem));
    }
    Ok(())
}
