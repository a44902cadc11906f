//! The real routes and the real bridge, in front of a backend that follows a script.

mod adapters;
mod capabilities;
mod failures;
mod harness;
mod options;
mod reasoning;
mod sampling;
mod streaming;
mod strict;
mod text;
mod vllm;
mod vocabularies;
