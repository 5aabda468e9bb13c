//! The race checker's memory: the last write to each byte, and each stream's last read since.
//!
//! An operation gets its clock when it is queued, from the waits alone. It is checked when it runs,
//! after all that it is ordered after. So whichever of two unordered operations runs second finds
//! the other here, however far apart they run.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;

use rangemap::RangeMap;

use super::clock::{Clock, Step};
use crate::backend::Access;
use crate::race::{CallSite, Race, RaceAccess};

/// An operation, as a report shows it.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Actor {
    /// Its place among the calls on all streams.
    pub(super) sequence: u64,
    pub(super) step: Step,
    pub(super) operation: String,
    pub(super) stream: Option<Arc<str>>,
    pub(super) site: &'static Location<'static>,
}

type Accesses = RangeMap<usize, Arc<Actor>>;

#[derive(Default)]
pub(super) struct History {
    writes: Accesses,
    /// By stream.
    reads: BTreeMap<usize, Accesses>,
}

impl History {
    /// Notes an access by `actor`, which is ordered after whatever `clock` covers.
    pub(super) fn add(
        &mut self,
        actor: &Arc<Actor>,
        clock: &Clock,
        range: Range<usize>,
        access: Access,
    ) -> Result<(), Arc<Race>> {
        if range.is_empty() {
            return Ok(());
        }
        let reads = self.reads.values().filter(|_| access == Access::Write);
        let conflicting = reads.map(|reads| (reads, Access::Read));
        for (accesses, theirs) in [(&self.writes, Access::Write)].into_iter().chain(conflicting) {
            let mut overlapping = accesses.overlapping(&range);
            if let Some((touched, other)) = overlapping.find(|(_, other)| !clock.covers(other.step))
            {
                let shared = touched.start.max(range.start)..touched.end.min(range.end);
                return Err(report([(other, theirs), (actor, access)], shared));
            }
        }
        if access == Access::Read {
            self.reads.entry(actor.step.stream).or_default().insert(range, actor.clone());
        } else {
            self.reads.retain(|_, reads| {
                reads.remove(range.clone());
                !reads.is_empty()
            });
            self.writes.insert(range, actor.clone());
        }
        Ok(())
    }
}

fn report(mut sides: [(&Actor, Access); 2], shared: Range<usize>) -> Arc<Race> {
    sides.sort_by_key(|(actor, _)| actor.sequence);
    let [earlier, later] = sides.map(|(actor, access)| RaceAccess {
        operation: actor.operation.clone(),
        stream: actor.stream.as_deref().map(String::from),
        site: CallSite { file: actor.site.file().into(), line: actor.site.line() },
        writes: access == Access::Write,
    });
    Arc::new(Race { earlier, later, addresses: shared.start as u64..shared.end as u64 })
}
