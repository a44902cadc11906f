//! Rewrites a conversation that breaks a template's [`Rules`] into one that keeps them.
//!
//! Text never moves past another message, and a repair touches only a message and the one before
//! it. So earlier turns render as they did, and their prefix is reused.

use std::mem::take;

use crate::arguments::make_object;
use crate::rules::{After, Rules, Trial, Turn};
use crate::{Content, Message, history};

/// The assistant's turn, for a template that wants one between a result and a user's message.
const ACKNOWLEDGEMENT: &str = "OK.";

impl Rules {
    pub(crate) fn repair(&self, mut messages: Vec<Message>, trial: &Trial<'_>) -> Vec<Message> {
        if self.needs_object_arguments {
            let calls = messages.iter_mut().flat_map(|each| &mut each.tool_calls);
            calls.for_each(|call| make_object(&mut call.arguments));
        }
        // The rules come from a few samples, so the template has the last word.
        if self.are_kept_by(&messages) || trial.prints_all(&messages) {
            return messages;
        }

        let last_answer = last_answer(&messages);
        let mut needs_a_user = self.lacks_a_user(&messages);
        let mut repaired = Repaired {
            rules: self,
            trial,
            messages: Vec::with_capacity(messages.len()),
            after: After::Start,
        };
        for (position, mut message) in messages.into_iter().enumerate() {
            let is_system = matches!(Turn::of(&message), Turn::System | Turn::Developer);
            if !is_system && take(&mut needs_a_user) {
                repaired.add(Message::new("user", ""));
            }
            if self.loses_parts(&message) {
                message.content = Some(message.take_content());
            }
            match self.fault(&message, position < last_answer) {
                Some(Fault::NoText) => message.append(" "),
                Some(Fault::TextBesideCalls) if !message.has_text() => message.content = None,
                Some(Fault::TextBesideCalls) => {
                    let calls = Message {
                        role: message.role.clone(),
                        tool_calls: take(&mut message.tool_calls),
                        ..Message::default()
                    };
                    repaired.add(std::mem::replace(&mut message, calls));
                }
                Some(Fault::ReasoningBesideText) => {
                    let text = message.take_content();
                    let reasoning = message.reasoning.take().unwrap_or_default();
                    message.append(reasoning);
                    message.append(text);
                }
                None => {}
            }
            repaired.add(message);
        }
        if needs_a_user {
            repaired.add(Message::new("user", ""));
        }
        repaired.messages
    }

    fn are_kept_by(&self, messages: &[Message]) -> bool {
        let last_answer = last_answer(messages);
        let next = |after: After, (position, message)| {
            let turn = Turn::of(message);
            let is_sound = self.fault(message, position < last_answer).is_none();
            (is_sound && !self.loses_parts(message) && self.allows(after, turn))
                .then(|| after.then(turn))
        };
        let end = messages.iter().enumerate().try_fold(After::Start, next);
        end.is_some() && !self.lacks_a_user(messages)
    }

    fn lacks_a_user(&self, messages: &[Message]) -> bool {
        self.needs_a_user && messages.iter().all(|message| message.role != "user")
    }

    fn loses_parts(&self, message: &Message) -> bool {
        let turn = match Turn::of(message) {
            Turn::Developer => Turn::System,
            Turn::Calls => Turn::Assistant,
            turn => turn,
        };
        let has_several =
            matches!(&message.content, Some(Content::Parts(parts)) if parts.len() > 1);
        has_several && self.drops_later_parts.contains(&turn)
    }

    fn fault(&self, message: &Message, is_answered: bool) -> Option<Fault> {
        let drops_text =
            self.drops_text_beside_calls || is_answered && self.drops_text_beside_answered_calls;
        let refuses_reasoning =
            self.refuses_reasoning_beside_text_and_calls && message.reasoning.is_some();
        match (Turn::of(message), message.has_text()) {
            (Turn::Assistant, false) if self.needs_assistant_text => Some(Fault::NoText),
            (Turn::Calls, _) if drops_text && message.content.is_some() => {
                Some(Fault::TextBesideCalls)
            }
            (Turn::Calls, true) if refuses_reasoning => Some(Fault::ReasoningBesideText),
            _ => None,
        }
    }
}

/// What is wrong with a message, whatever it comes after.
enum Fault {
    NoText,
    TextBesideCalls,
    ReasoningBesideText,
}

fn last_answer(messages: &[Message]) -> usize {
    let is_answer = |message| Turn::of(message) == Turn::Assistant;
    messages.iter().rposition(is_answer).unwrap_or(0)
}

struct Repaired<'a> {
    rules: &'a Rules,
    trial: &'a Trial<'a>,
    messages: Vec<Message>,
    after: After,
}

impl Repaired<'_> {
    fn add(&mut self, mut message: Message) {
        use Turn::{Assistant, Calls, Developer, Result, System, User};

        let turn = Turn::of(&message);
        if self.rules.allows(self.after, turn) {
            return self.push(message);
        }
        match (self.after, turn) {
            (_, Developer) => {
                message.role = "system".into();
                self.add(message);
            }
            // A new turn of the user's would make many templates drop the reasoning before it.
            (After::Preamble | After::Turn(System | User | Result), System)
            | (After::Turn(User), User)
            | (After::Turn(Assistant | Calls), Assistant | Calls) => self.merge(message),
            (_, System) => {
                message.role = "user".into();
                self.add(message);
            }
            (_, Result) => self.add(history::result_as_user_turn(message, None)),
            (After::Turn(Calls), User) => {
                if let Some(unanswered) = self.messages.last_mut() {
                    history::calls_as_text(unanswered, self.trial.profile.format);
                }
                self.push(message);
            }
            (After::Turn(Result), User) => {
                self.push(Message::new("assistant", ACKNOWLEDGEMENT));
                self.push(message);
            }
            (_, Assistant | Calls) => {
                self.push(Message::new("user", ""));
                self.push(message);
            }
            _ => self.push(message),
        }
    }

    fn push(&mut self, message: Message) {
        self.after = self.after.then(Turn::of(&message));
        self.messages.push(message);
    }

    fn merge(&mut self, mut message: Message) {
        let Some(last) = self.messages.last_mut() else {
            return self.push(message);
        };
        if message.has_text() {
            last.append(message.take_content());
        }
        if let Some(more) = message.reasoning {
            last.reasoning.get_or_insert_default().push_str(&more);
        }
        last.tool_calls.extend(message.tool_calls);
        self.after = self.after.then(Turn::of(last));
    }
}
