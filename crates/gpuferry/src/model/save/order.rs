//! Keeps a save from replacing the file of a later one to the same path.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::host::process::ProcessId;

/// The thread that writes never takes this lock, so a fork can't find it held by that one.
static UNDER_WAY: Mutex<Option<UnderWay>> = Mutex::new(None);

#[derive(Default)]
struct UnderWay {
    process: ProcessId,
    count: u64,
    published: BTreeMap<PathBuf, Weak<Mutex<u64>>>,
}

/// A save's place among those to its file. A later save can't always wait for it, as when that
/// comes from a signal's handler on the same thread.
pub(super) struct SaveOrder {
    pub(super) destination: PathBuf,
    number: u64,
    /// The number of the save whose file is there.
    published: Arc<Mutex<u64>>,
}

impl SaveOrder {
    pub(super) fn next(destination: PathBuf) -> Self {
        let mut all = UNDER_WAY.lock();
        all.take_if(|all| !all.process.is_current());
        let all = all.get_or_insert_default();
        all.published.retain(|_, published| published.strong_count() > 0);
        let published = all.published.get(&destination).and_then(Weak::upgrade).unwrap_or_default();
        all.published.insert(destination.clone(), Arc::downgrade(&published));
        all.count += 1;
        Self { destination, number: all.count, published }
    }

    /// Calls `replace`, unless a later save's file is there already.
    pub(super) fn publish(&self, replace: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let mut published = self.published.lock();
        if *published > self.number {
            return Ok(());
        }
        replace().map(|()| *published = self.number)
    }
}
