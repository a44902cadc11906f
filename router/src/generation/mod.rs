//! The one generation stream. A whole answer is this stream, collected.

mod answer;
mod budget;
mod retry;
mod sequence;
mod step;
mod stream;
mod text;

pub use self::answer::{Answer, Call, Choice};
pub(crate) use self::step::LEAST_LOGPROB;
pub use self::step::{End, Finish, Prefill, Step, Token, Usage};
pub use self::stream::Generation;
