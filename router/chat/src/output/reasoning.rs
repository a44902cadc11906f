//! The ways in which models set their reasoning apart.

#[derive(Clone, Copy, Debug)]
pub(crate) struct Reasoning {
    pub(crate) open: &'static str,
    pub(crate) close: &'static str,
    /// The layout that the model learnt: inside each of the two markers, and after the second.
    padding: &'static str,
    after: &'static str,
    pub(crate) channels: Option<&'static Channels>,
}

/// A turn that is a series of messages, each with a header that says what it holds.
#[derive(Debug)]
pub(crate) struct Channels {
    pub(super) header_ends: &'static [&'static str],
    pub(super) message_ends: &'static [&'static str],
    /// Other special tokens in headers.
    pub(super) in_header: &'static [&'static str],
    /// What the header of reasoning holds.
    pub(super) of_reasoning: &'static str,
    /// The header of an answer.
    pub(crate) answer: &'static str,
}

const fn tagged(open: &'static str, close: &'static str) -> Reasoning {
    Reasoning {
        open,
        close,
        padding: "\n",
        after: "\n\n",
        channels: None,
    }
}

/// Harmony (gpt-oss), Muse, Kimi K3, Inkling, Gemma 4, and the tags of all others.
pub(crate) static REASONING: [Reasoning; 8] = [
    Reasoning {
        open: "<|channel|>analysis<|message|>",
        close: "<|end|>",
        padding: "",
        after: "<|start|>assistant",
        channels: Some(&Channels {
            header_ends: &["<|message|>"],
            message_ends: &["<|end|>", "<|start|>", "<|call|>", "<|return|>"],
            in_header: &["<|channel|>", "<|constrain|>"],
            of_reasoning: "<|channel|>analysis",
            answer: "<|channel|>final<|message|>",
        }),
    },
    Reasoning {
        open: " to=self<|message|>",
        close: "<|eom|>",
        padding: "",
        after: "<|start|>assistant",
        channels: Some(&Channels {
            header_ends: &["<|message|>"],
            message_ends: &["<|eom|>", "<|start|>", "<|eot|>"],
            in_header: &[],
            of_reasoning: "to=self<",
            answer: " to=user<|message|>",
        }),
    },
    Reasoning {
        open: "<|open|>think<|sep|>",
        close: "<|close|>think<|sep|>",
        padding: "",
        after: "",
        channels: Some(&Channels {
            header_ends: &["<|sep|>"],
            message_ends: &[
                "<|close|>think<|sep|>",
                "<|close|>response<|sep|>",
                "<|close|>message<|sep|>",
            ],
            in_header: &["<|open|>"],
            of_reasoning: "<|open|>think",
            answer: "<|open|>response<|sep|>",
        }),
    },
    Reasoning {
        open: "<|content_thinking|>",
        close: "<|end_message|>",
        padding: "",
        after: "<|message_model|>",
        channels: Some(&Channels {
            header_ends: &[
                "<|content_thinking|>",
                "<|content_text|>",
                "<|content_invoke_tool_json|>",
            ],
            message_ends: &["<|end_message|>", "<|message_model|>"],
            in_header: &[],
            of_reasoning: "<|content_thinking|>",
            answer: "<|content_text|>",
        }),
    },
    Reasoning {
        after: "",
        ..tagged("<|channel>thought", "<channel|>")
    },
    tagged("<think>", "</think>"),
    tagged("[THINK]", "[/THINK]"),
    tagged("<seed:think>", "</seed:think>"),
];

/// What the server writes in the model's place, to take it from its reasoning to its answer.
#[derive(Clone, Debug)]
pub struct EndOfReasoning {
    pub closing: String,
    /// The part of `closing` after the marker, which a grammar would not let the model write.
    pub after_marker: String,
}

impl Reasoning {
    pub(crate) fn opening(self) -> String {
        [self.open, self.padding].concat()
    }

    /// If the model `may_call` a tool in its own format, it is left to choose its next header.
    pub(crate) fn end(self, may_call: bool) -> EndOfReasoning {
        let channels = self.channels.filter(|_| !may_call);
        let after_marker = [self.after, channels.map_or("", |all| all.answer)].concat();
        EndOfReasoning {
            closing: [self.padding, self.close, &after_marker].concat(),
            after_marker,
        }
    }
}
