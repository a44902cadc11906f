//! The ways in which models write tool calls.

/// Text that a model writes before and after a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tags {
    pub(crate) open: &'static str,
    pub(crate) close: &'static str,
}

const fn tags(open: &'static str, close: &'static str) -> Tags {
    Tags { open, close }
}

pub(crate) const HERMES: Tags = tags("<tool_call>", "</tool_call>");
pub(crate) const MISTRAL_CALLS: &str = "[TOOL_CALLS]";
pub(crate) const GRANITE_CALLS: &str = "<|tool_call|>";
/// What Harmony and Kimi put before a tool's name.
pub(crate) const FUNCTIONS: &str = "functions.";
pub(super) const GEMMA_QUOTE: &str = "<|\"|>";

/// Tags around a JSON call or a list of them: Hermes and Qwen, Nemotron, MiniMax-M1 and Hunyuan,
/// and Inkling.
pub(crate) const JSON_CALL_TAGS: [Tags; 4] = [
    HERMES,
    tags("<TOOLCALL>", "</TOOLCALL>"),
    tags("<tool_calls>", "</tool_calls>"),
    tags("<|content_invoke_tool_json|>", "<|end_message|>"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallFormat {
    /// `<tool_call>{"name": .., "arguments": ..}</tool_call>`
    TaggedJson(Tags),
    /// One of [`SYNTAXES`].
    Marked(&'static Syntax),
    /// `{"name": .., "parameters": ..}`, as the whole answer or after `<|python_tag|>`.
    Llama3,
    /// `[TOOL_CALLS][{"name": .., "arguments": ..}]` or `[TOOL_CALLS]NAME[ARGS]{..}`
    Mistral,
    /// `<|tool_call|>[{"name": .., "arguments": ..}]`. Granite 3.1 writes `<tool_call>` instead.
    Granite3,
    /// A message with `to=functions.NAME` in its header, and JSON as its body.
    Harmony,
    /// No format was recognised: Hermes' tags, or JSON as the whole answer.
    Generic,
    /// A grammar allows nothing but JSON, so any marker is part of a string.
    Constrained,
}

/// A format whose calls start with the tool's name.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Syntax {
    pub(crate) name: &'static str,
    /// What is written before and after a call, or a run of calls.
    pub(crate) around: &'static [Tags],
    /// One of these comes right before the name.
    pub(crate) before_name: &'static [&'static str],
    pub(crate) body: Body,
}

/// What follows the name.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Body {
    /// JSON or the like, in which and before which these markers may come.
    Object(&'static [&'static str]),
    /// `(KEY=VALUE, ..)`
    Keywords,
    Xml(XmlTags),
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct XmlTags {
    /// Ends the tag that holds the name.
    pub(super) name_end: &'static str,
    /// Around the key. Attributes may follow it.
    pub(crate) key: Tags,
    pub(super) value: Tags,
    pub(super) call_end: &'static str,
    /// A value is on lines of its own.
    pub(super) padded: bool,
}

/// `<invoke name="NAME"><parameter name="KEY">VALUE</parameter></invoke>`, each tag with a prefix.
macro_rules! invoke {
    ($name:literal, $prefix:literal, $($block:literal),+) => {
        Syntax {
            name: $name,
            around: &[$(tags(
                concat!("<", $prefix, $block, ">"),
                concat!("</", $prefix, $block, ">"),
            )),+],
            before_name: &[concat!("<", $prefix, "invoke name=\"")],
            body: Body::Xml(XmlTags {
                name_end: ">",
                key: tags(concat!("<", $prefix, "parameter name=\""), "\""),
                value: tags("\">", concat!("</", $prefix, "parameter>")),
                call_end: concat!("</", $prefix, "invoke>"),
                padded: false,
            }),
        }
    };
}

pub(super) const KIMI_ARGUMENTS: &str = "<|tool_call_argument_begin|>";

pub(crate) static SYNTAXES: [Syntax; 12] = [
    Syntax {
        name: "Qwen XML",
        around: &[HERMES, tags("<seed:tool_call>", "</seed:tool_call>")],
        before_name: &["<function="],
        body: Body::Xml(XmlTags {
            name_end: ">",
            key: tags("<parameter=", ">"),
            value: tags(">", "</parameter>"),
            call_end: "</function>",
            padded: true,
        }),
    },
    Syntax {
        name: "GLM",
        around: &[HERMES],
        before_name: &[""],
        body: Body::Xml(XmlTags {
            name_end: "",
            key: tags("<arg_key>", "</arg_key>"),
            value: tags("<arg_value>", "</arg_value>"),
            call_end: HERMES.close,
            padded: false,
        }),
    },
    Syntax {
        name: "Gemma 4",
        around: &[tags("<|tool_call>", "<tool_call|>")],
        before_name: &["call:"],
        body: Body::Object(&[GEMMA_QUOTE]),
    },
    Syntax {
        name: "DeepSeek V3",
        around: &[
            tags("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
            tags("<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"),
            tags("<｜tool▁call▁begin｜>", "```<｜tool▁call▁end｜>"),
            // Its templates print no tools, and our own instructions ask for these.
            HERMES,
        ],
        before_name: &["function<｜tool▁sep｜>", ""],
        body: Body::Object(&[]),
    },
    invoke!("DeepSeek DSML", "｜DSML｜", "function_calls", "tool_calls"),
    invoke!("DeepSeek DSML", "｜DSML｜ ", "calls"),
    Syntax {
        name: "Kimi K2",
        around: &[
            tags("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
            tags("<|tool_call_begin|>", "<|tool_call_end|>"),
        ],
        before_name: &[FUNCTIONS, ""],
        body: Body::Object(&[KIMI_ARGUMENTS]),
    },
    Syntax {
        name: "Kimi K3",
        around: &[tags("<|open|>tools<|sep|>", "<|close|>tools<|sep|>")],
        before_name: &["<|open|>call tool=\""],
        body: Body::Xml(XmlTags {
            name_end: "<|sep|>",
            key: tags("<|open|>argument key=\"", "\""),
            value: tags("<|sep|>", "<|close|>argument<|sep|>"),
            call_end: "<|close|>call<|sep|>",
            padded: false,
        }),
    },
    invoke!("Muse", "atem:", "function_calls"),
    Syntax {
        around: &[tags("<minimax:tool_call>", "</minimax:tool_call>")],
        ..invoke!("MiniMax M2", "", "tool_call")
    },
    Syntax {
        name: "LFM2",
        around: &[tags("<|tool_call_start|>", "<|tool_call_end|>")],
        before_name: &[""],
        body: Body::Keywords,
    },
    Syntax {
        name: "OLMo 3",
        around: &[tags("<function_calls>", "</function_calls>")],
        before_name: &[""],
        body: Body::Keywords,
    },
];

static MISTRAL: Syntax = Syntax {
    name: "Mistral",
    around: &[],
    before_name: &[""],
    body: Body::Object(&["[CALL_ID]", "[ARGS]"]),
};

impl CallFormat {
    pub(super) fn syntax(self) -> Option<&'static Syntax> {
        match self {
            Self::Marked(syntax) => Some(syntax),
            Self::Mistral => Some(&MISTRAL),
            _ => None,
        }
    }

    /// The markers before calls, and those after them.
    pub(super) fn around(self) -> (Vec<&'static str>, Vec<&'static str>) {
        let split = |all: &[Tags]| all.iter().map(|tags| (tags.open, tags.close)).unzip();
        match self {
            Self::TaggedJson(tags) => split(&[tags]),
            Self::Marked(syntax) => split(syntax.around),
            Self::Generic => split(&[HERMES]),
            Self::Llama3 => (vec!["<|python_tag|>"], Vec::new()),
            Self::Mistral => (vec![MISTRAL_CALLS], Vec::new()),
            Self::Granite3 => (vec![GRANITE_CALLS, HERMES.open], vec![HERMES.close]),
            Self::Harmony | Self::Constrained => split(&[]),
        }
    }

    /// Whether an answer that starts with JSON may be a call.
    pub(super) fn allows_bare_json(self) -> bool {
        matches!(
            self,
            Self::Llama3 | Self::Granite3 | Self::Generic | Self::Constrained
        )
    }

    pub(crate) fn arguments_key(self) -> &'static str {
        match self {
            Self::Llama3 => "parameters",
            _ => "arguments",
        }
    }
}

impl Syntax {
    /// The markers inside a call.
    pub(super) fn markers(&self) -> Vec<&'static str> {
        let body = match &self.body {
            Body::Object(markers) => markers.to_vec(),
            Body::Keywords => Vec::new(),
            Body::Xml(XmlTags {
                key,
                value,
                call_end,
                ..
            }) => vec![key.open, key.close, value.open, value.close, call_end],
        };
        [self.before_name, &body].concat()
    }
}
