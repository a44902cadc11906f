//! The functions that a conversation can call: those declared, and those added along the way.

use std::collections::HashSet;

use tgi_trtllm_chat::DeferredTools;

use super::tools::Function;

pub(super) struct Toolset {
    pub(super) functions: Vec<Function>,
    pub(super) deferred: DeferredTools,
    names: HashSet<String>,
}

impl Toolset {
    pub(super) fn new(functions: Vec<Function>) -> Self {
        Self {
            names: functions.iter().map(Function::name).collect(),
            functions,
            deferred: DeferredTools::default(),
        }
    }

    /// `search` is the id of the call that found them. It may find some that are here already.
    pub(super) fn add(&mut self, mut functions: Vec<Function>, search: Option<String>) {
        functions.retain(|function| self.names.insert(function.name()));
        if let Some(id) = search {
            let names = || functions.iter().map(Function::name);
            self.deferred.names.extend(names());
            self.deferred.loaded.entry(id).or_default().extend(names());
        }
        self.functions.extend(functions);
    }
}
