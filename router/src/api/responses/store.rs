//! Stored responses, in bounded memory. The least recently used goes first.
//!
//! A response holds its whole conversation, so it outlives those that it continues. Each turn is
//! shared among the responses that hold it, and counts once.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;

use super::ids::ResponseId;
use super::item::Item;
use crate::api::blocks::Blocks;
use crate::{Error, ErrorKind};

/// What one request may take from the store, however small its body: four million tokens or so.
const MAX_RECALLED_BYTES: usize = 16 << 20;
/// For an entry's place in the maps, and the allocator's own records.
const ENTRY_BYTES: usize = 512;

pub(super) struct Store {
    capacity: usize,
    used: Arc<AtomicUsize>,
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    by_id: HashMap<ResponseId, Entry>,
    by_use: BTreeMap<u64, ResponseId>,
    clock: u64,
}

struct Entry {
    body: Bytes,
    /// The last is the response's own.
    turns: Vec<Arc<Turn>>,
    last_use: u64,
    _charge: Charge,
}

/// A request's input, and then its answer.
struct Turn {
    items: Vec<Item>,
    inputs: usize,
    charge: Charge,
}

/// Bytes that count as used until this is dropped.
struct Charge(usize, Arc<AtomicUsize>);

impl Drop for Charge {
    fn drop(&mut self) {
        self.1.fetch_sub(self.0, Relaxed);
    }
}

impl Entries {
    fn insert(&mut self, id: ResponseId, mut entry: Entry) -> &Entry {
        self.clock += 1;
        entry.last_use = self.clock;
        self.by_use.insert(self.clock, id);
        self.by_id.entry(id).or_insert(entry)
    }

    fn remove(&mut self, id: ResponseId) -> Option<Entry> {
        let entry = self.by_id.remove(&id)?;
        self.by_use.remove(&entry.last_use);
        Some(entry)
    }

    fn touch(&mut self, id: ResponseId) -> Option<&Entry> {
        let entry = self.remove(id)?;
        Some(self.insert(id, entry))
    }
}

impl Store {
    /// With a capacity of 0, nothing is stored.
    pub(super) fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self {
            capacity,
            used: Arc::default(),
            entries: Mutex::default(),
        })
    }

    pub(super) fn body(&self, id: &str) -> Result<Bytes, Error> {
        let body = ResponseId::parse(id).and_then(|id| Some(self.lock().touch(id)?.body.clone()));
        body.ok_or_else(|| self.not_found(id))
    }

    pub(super) fn delete(&self, id: &str) -> Result<(), Error> {
        let entry = ResponseId::parse(id).and_then(|id| self.lock().remove(id));
        entry.map(drop).ok_or_else(|| self.not_found(id))
    }

    /// Starts a request's use of the store, with the conversation that it continues.
    pub(super) fn recall(self: &Arc<Self>, previous: Option<&str>) -> Result<Recall<'_>, Error> {
        let mut recall = Recall {
            store: self,
            turns: Vec::new(),
            bytes: 0,
        };
        if let Some(id) = previous {
            let taken = recall.conversation(id);
            taken.map_err(|error| error.about("previous_response_id"))?;
        }
        Ok(recall)
    }

    /// For an id in the path, in OpenAI's words.
    fn not_found(&self, id: &str) -> Error {
        let message = format!(
            "Response with id \"{id:.80}\" not found. {}",
            self.why_gone()
        );
        Error::new(ErrorKind::NotFound, message)
    }

    /// For an id in a request's field.
    fn gone(&self) -> Error {
        let problem = format!("was not found. {}", self.why_gone());
        Error::new(ErrorKind::Invalid, problem)
    }

    fn why_gone(&self) -> String {
        let cause = match self.capacity {
            0 => "Batches and servers with `--response-store-size` 0 store nothing",
            _ => {
                "It was not stored, is on another replica, or is gone after a deletion, a restart \
                 or a full `--response-store-size`"
            }
        };
        format!("{cause}. Send the whole conversation in `input`")
    }

    fn charge(&self, bytes: usize) -> Charge {
        self.used.fetch_add(bytes, Relaxed);
        Charge(bytes, self.used.clone())
    }

    fn lock(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What one request takes from the store.
pub(super) struct Recall<'a> {
    store: &'a Arc<Store>,
    turns: Vec<Arc<Turn>>,
    bytes: usize,
}

impl Recall<'_> {
    pub(super) fn earlier_items(&self) -> impl Iterator<Item = &Item> {
        self.turns.iter().flat_map(|turn| &turn.items)
    }

    /// An item of a stored response's output.
    pub(super) fn item(&mut self, id: &str) -> Result<Item, Error> {
        let store = self.store;
        let gone = || store.gone();
        let (id, index) = ResponseId::parse_item(id).ok_or_else(gone)?;
        let turn = (store.lock().touch(id)).and_then(|entry| entry.turns.last().cloned());
        let turn = turn.ok_or_else(gone)?;
        let item = turn.items[turn.inputs..].get(index).ok_or_else(gone)?;
        self.take(item.bytes())?;
        Ok(item.clone())
    }

    /// `None` if it is not `wanted`, or the store is off.
    pub(super) fn draft(&self, input: &[Item], wanted: bool) -> Option<Draft> {
        (wanted && self.store.capacity > 0).then(|| Draft {
            store: self.store.clone(),
            turns: self.turns.clone(),
            items: input.to_vec(),
        })
    }

    fn conversation(&mut self, id: &str) -> Result<(), Error> {
        let turns = |id| Some(self.store.lock().touch(id)?.turns.clone());
        let turns = ResponseId::parse(id).and_then(turns);
        self.turns = turns.ok_or_else(|| self.store.gone())?;
        self.take(bytes_of(&self.turns))
    }

    fn take(&mut self, bytes: usize) -> Result<(), Error> {
        self.bytes += bytes;
        if self.bytes > MAX_RECALLED_BYTES {
            let problem = format!("takes the stored input over {MAX_RECALLED_BYTES} bytes");
            return Err(Error::new(ErrorKind::ContextLength, problem));
        }
        Ok(())
    }
}

fn bytes_of(turns: &[Arc<Turn>]) -> usize {
    turns.iter().map(|turn| turn.charge.0).sum()
}

/// A response that will be stored if it ends.
pub(super) struct Draft {
    store: Arc<Store>,
    turns: Vec<Arc<Turn>>,
    items: Vec<Item>,
}

impl Draft {
    pub(super) fn save(self, id: ResponseId, body: &[u8], output: &Blocks) {
        let Self {
            store,
            mut turns,
            mut items,
        } = self;
        let inputs = items.len();
        items.reserve_exact(output.list.len());
        items.extend(output.list.iter().map(Item::from));
        let turn_bytes = size_of::<Turn>() + items.iter().map(Item::bytes).sum::<usize>();
        turns.reserve_exact(1);
        let entry_bytes = ENTRY_BYTES + body.len() + turns.capacity() * size_of::<Arc<Turn>>();
        // It would push out everything else, and then itself.
        if bytes_of(&turns) + turn_bytes + entry_bytes > store.capacity {
            return;
        }
        turns.push(Arc::new(Turn {
            items,
            inputs,
            charge: store.charge(turn_bytes),
        }));
        let entry = Entry {
            body: Bytes::copy_from_slice(body),
            turns,
            last_use: 0,
            _charge: store.charge(entry_bytes),
        };
        let mut entries = store.lock();
        entries.insert(id, entry);
        while store.used.load(Relaxed) > store.capacity
            && let Some((_, oldest)) = entries.by_use.pop_first()
        {
            entries.by_id.remove(&oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::blocks::{Block, BlockKind};

    fn save(store: &Arc<Store>, previous: Option<&str>, bytes: usize) -> String {
        let mut output = Blocks::default();
        output.list.push(Block {
            kind: BlockKind::Text,
            text: "a".repeat(bytes),
        });
        let (id, recall) = (ResponseId::new().unwrap(), store.recall(previous).unwrap());
        recall.draft(&[], true).unwrap().save(id, b"{}", &output);
        assert!(store.used.load(Relaxed) <= store.capacity);
        id.to_string()
    }

    #[test]
    fn the_least_recently_used_goes_first_and_one_too_large_pushes_out_none() {
        let store = Store::new(35_000);
        let [a, b, c] = [(); 3].map(|()| save(&store, None, 10_000));
        store.body(&a).unwrap();
        let (d, huge) = (save(&store, None, 10_000), save(&store, None, 35_000));
        let kept = [a, b, c, d, huge].map(|id| store.body(&id).is_ok());
        assert_eq!(kept, [true, false, true, true, false]);
    }

    #[test]
    fn a_conversation_counts_once_and_outlives_its_first_responses() {
        let store = Store::new(250_000);
        let mut ids = vec![save(&store, None, 10_000)];
        while ids.len() < 20 {
            ids.push(save(&store, ids.last().map(String::as_str), 10_000));
        }
        let last = ids.pop().unwrap();
        ids.iter().for_each(|id| store.delete(id).unwrap());
        assert_eq!(
            store.recall(Some(&last)).unwrap().earlier_items().count(),
            20
        );
        store.delete(&last).unwrap();
        assert_eq!(store.used.load(Relaxed), 0);
    }

    #[test]
    fn references_cannot_multiply_an_item_without_end() {
        let store = Store::new(2 << 20);
        let item = ResponseId::parse(&save(&store, None, 1 << 20))
            .unwrap()
            .item("msg", 0);
        let mut recall = store.recall(None).unwrap();
        let taken = (0..100).take_while(|_| recall.item(&item).is_ok());
        assert_eq!(taken.count(), 15);
    }
}
