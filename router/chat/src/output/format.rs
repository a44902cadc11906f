//! The ways in which models mark tool calls and reasoning.

/// Text that a model writes before and after a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tags {
    pub(crate) open: &'static str,
    pub(crate) close: &'static str,
}

const fn tags(open: &'static str, close: &'static str) -> Tags {
    Tags { open, close }
}

impl Tags {
    /// How a model ends its reasoning, with the layout that it learnt.
    pub(crate) fn closing(self) -> String {
        format!("\n{}\n\n", self.close)
    }
}

pub(crate) const HERMES: Tags = tags("<tool_call>", "</tool_call>");
pub(crate) const MISTRAL_CALLS: &str = "[TOOL_CALLS]";
pub(crate) const XML_FUNCTION: &str = "<function=";

/// Tags around a JSON call or a list of them: Hermes and Qwen, Nemotron, MiniMax-M1 and Hunyuan.
pub(crate) const JSON_CALL_TAGS: [Tags; 3] = [
    HERMES,
    tags("<TOOLCALL>", "</TOOLCALL>"),
    tags("<tool_calls>", "</tool_calls>"),
];

pub(crate) const REASONING_TAGS: [Tags; 3] = [
    tags("<think>", "</think>"),
    tags("[THINK]", "[/THINK]"),
    tags("<seed:think>", "</seed:think>"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallFormat {
    /// `<tool_call>{"name": .., "arguments": ..}</tool_call>`
    TaggedJson(Tags),
    /// `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`
    QwenXml,
    /// `{"name": .., "parameters": ..}`, as the whole answer or after `<|python_tag|>`.
    Llama3,
    /// `[TOOL_CALLS][{"name": .., "arguments": ..}]` or `[TOOL_CALLS]NAME[ARGS]{..}`
    Mistral,
    /// No format was recognised: Hermes' tags, or JSON as the whole answer.
    Generic,
    /// A grammar allows nothing but JSON, so any marker is part of a string.
    Constrained,
}

impl CallFormat {
    pub(super) fn openers(self) -> Vec<&'static str> {
        match self {
            Self::TaggedJson(tags) => vec![tags.open],
            Self::QwenXml => vec![HERMES.open, XML_FUNCTION],
            Self::Llama3 => vec!["<|python_tag|>"],
            Self::Mistral => vec![MISTRAL_CALLS],
            Self::Generic => vec![HERMES.open],
            Self::Constrained => Vec::new(),
        }
    }

    pub(super) fn closer(self) -> Option<&'static str> {
        match self {
            Self::TaggedJson(tags) => Some(tags.close),
            Self::QwenXml | Self::Generic => Some(HERMES.close),
            Self::Llama3 | Self::Mistral | Self::Constrained => None,
        }
    }

    /// Markers inside a call.
    pub(super) fn separators(self) -> &'static [&'static str] {
        match self {
            Self::Mistral => &["[CALL_ID]", "[ARGS]"],
            Self::QwenXml => &["</function>", "<parameter=", "</parameter>"],
            _ => &[],
        }
    }

    /// Whether an answer that starts with JSON may be a call.
    pub(super) fn allows_bare_json(self) -> bool {
        matches!(self, Self::Llama3 | Self::Generic | Self::Constrained)
    }

    pub(crate) fn arguments_key(self) -> &'static str {
        match self {
            Self::Llama3 => "parameters",
            _ => "arguments",
        }
    }
}
