//! The CPU device's streams, and CUDA's rules for what each operation comes after.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, HashMap};
use std::panic::Location;
use std::sync::mpsc::Sender;
use std::sync::{Arc, OnceLock, Weak};
use std::thread::ThreadId;

use super::checks::Checks;
use super::clock::{Clock, HOST, Step};
use super::history::Actor;
use super::monitor::Monitor;
use super::shuffle::Shuffler;
use super::thread::{self, Mark, Task, Work};
use crate::backend::origin::Origin;
use crate::backend::{
    DEFAULT_STREAM_TRAITS, LEGACY_NAME, PER_THREAD_NAME, StreamHandle, StreamKey, StreamTraits,
    callback,
};
use crate::error::{Error, Result};

const LEGACY: usize = StreamHandle::LEGACY.0;

thread_local! {
    /// Shows when a thread is ending.
    static THIS_THREAD: Arc<()> = Arc::default();
}

pub(super) struct Streams {
    monitor: Arc<Monitor>,
    shuffler: Option<Arc<Shuffler>>,
    checks_races: bool,
    /// What the host has waited for, if there are any checks. All its threads count as one, since how
    /// they tell each other can't be seen from here.
    host: Option<Clock>,
    calls: u64,
    /// Destroyed ones too.
    streams: BTreeMap<usize, Stream>,
    per_thread: HashMap<ThreadId, (usize, Weak<()>)>,
}

struct Stream {
    name: Arc<str>,
    traits: StreamTraits,
    /// `None` once destroyed.
    tasks: Option<Sender<Task>>,
    last: Option<Arc<Mark>>,
}

impl Streams {
    pub(super) fn new(monitor: Arc<Monitor>, checks: Checks) -> Self {
        Self {
            monitor,
            shuffler: checks.shuffle.map(Shuffler::new),
            checks_races: checks.races,
            host: checks.any().then(Clock::default),
            calls: 0,
            streams: BTreeMap::new(),
            per_thread: HashMap::new(),
        }
    }

    pub(super) fn create(&mut self, name: &str, traits: StreamTraits) -> Result<usize> {
        // Taking over the id and the numbering of a settled stream keeps the clocks short.
        let reusable = |stream: &Stream| {
            stream.tasks.is_none() && stream.last.as_ref().is_none_or(|last| self.is_settled(last))
        };
        let reused = self.streams.iter().find(|(_, stream)| reusable(stream)).map(|(&id, _)| id);
        let highest =
            self.streams.keys().fold(StreamHandle::PER_THREAD.0, |highest, &id| highest.max(id));
        self.start(reused.unwrap_or(highest + 1), name, traits)
    }

    fn start(&mut self, id: usize, name: &str, traits: StreamTraits) -> Result<usize> {
        let tasks = Some(thread::start(self.monitor.clone())?);
        let last = self.streams.remove(&id).and_then(|destroyed| destroyed.last);
        self.streams.insert(id, Stream { name: name.into(), traits, tasks, last });
        Ok(id)
    }

    pub(super) fn destroy(&mut self, id: usize) {
        self.streams.entry(id).and_modify(|stream| stream.tasks = None);
    }

    /// The id behind a handle. The default streams start on first use.
    pub(super) fn resolve(&mut self, handle: StreamHandle) -> Result<usize> {
        if self.streams.get(&handle.0).is_some_and(|stream| stream.tasks.is_some()) {
            return Ok(handle.0);
        }
        match handle {
            StreamHandle::LEGACY => self.start(LEGACY, LEGACY_NAME, DEFAULT_STREAM_TRAITS),
            StreamHandle::PER_THREAD => {
                let this = std::thread::current().id();
                if let Some(&(id, _)) = self.per_thread.get(&this) {
                    return Ok(id);
                }
                self.destroy_orphans();
                let name = format!("{PER_THREAD_NAME} of {this:?}");
                let (id, alive) = (
                    self.create(&name, DEFAULT_STREAM_TRAITS)?,
                    THIS_THREAD.try_with(Arc::downgrade),
                );
                self.per_thread.insert(this, (id, alive.unwrap_or_default()));
                Ok(id)
            }
            StreamHandle(other) => Err(Error::invalid(
                "stream",
                format!(
                    "{other:#x} is no live stream of this CPU device; pass what Stream::as_raw gave, and keep that stream"
                ),
            )),
        }
    }

    /// Destroys the default streams of threads that are ending. Such a thread may still run its
    /// destructors, and wait for its stream there, so a stream with unsettled work stays.
    fn destroy_orphans(&mut self) {
        for (thread, (id, alive)) in self.per_thread.clone() {
            if alive.strong_count() == 0 && self.ends_of(id).iter().all(|end| self.is_settled(end))
            {
                self.per_thread.remove(&thread);
                self.destroy(id);
            }
        }
    }

    pub(super) fn traits(&self, id: usize) -> StreamTraits {
        self.streams[&id].traits
    }

    /// The ends of the streams that `chosen` picks.
    pub(super) fn ends(&self, chosen: impl Fn(StreamTraits) -> bool) -> Vec<Arc<Mark>> {
        let streams = self.streams.values().filter(|stream| chosen(stream.traits));
        streams.filter_map(|stream| stream.last.clone()).collect()
    }

    /// The end of a stream's own work, if it has had any.
    pub(super) fn own_end(&self, id: usize) -> Option<Arc<Mark>> {
        self.streams.get(&id)?.last.clone()
    }

    /// What a wait for a stream waits for.
    pub(super) fn ends_of(&self, id: usize) -> Vec<Arc<Mark>> {
        if id == LEGACY {
            self.ends(|traits| traits.blocking)
        } else {
            Vec::from_iter(self.own_end(id))
        }
    }

    /// What CUDA puts before an operation on a stream.
    pub(super) fn predecessors(&self, id: usize) -> Vec<Arc<Mark>> {
        let mut ends = self.ends_of(id);
        if self.traits(id).blocking {
            ends.extend(self.own_end(LEGACY));
        }
        ends
    }

    /// Queues work, or a bare mark, after `after`. That includes the stream's own end.
    pub(super) fn push(
        &mut self,
        id: usize,
        after: Vec<Arc<Mark>>,
        work: Option<(&dyn Fn() -> String, Work)>,
    ) -> Arc<Mark> {
        let last = &self.streams[&id].last;
        let step =
            Step { stream: id, number: last.as_ref().map_or(0, |last| last.step.number) + 1 };

        let mut clock = Clock::default();
        if let Some(host) = &self.host {
            after.iter().map(|mark| &mark.clock).chain([host]).for_each(|known| clock.join(known));
            clock.include(step);
        }
        let (describe, work) = work.unzip();
        let actor = describe.filter(|_| self.checks_races).map(|describe| {
            let Origin { site, stream } = Origin::current();
            let stream = Some(self.name_of(stream, id));
            self.calls += 1;
            Arc::new(Actor { sequence: self.calls, step, operation: describe(), stream, site })
        });
        let steps = || after.iter().map(|mark| mark.step).collect();
        let turn = self.shuffler.as_ref().map(|shuffler| shuffler.hold(step, steps()));
        let mark = Arc::new(Mark { step, clock, passed: OnceLock::new() });

        let stream = self.streams.get_mut(&id).expect("the id was resolved");
        stream.last = Some(mark.clone());
        let task = Task { after, turn, work, actor, mark: mark.clone() };
        let sent = stream.tasks.as_ref().and_then(|tasks| tasks.send(task).ok());
        sent.expect("a live stream has a thread");
        mark
    }

    /// The name of the stream that the user gave, or else of the one that does the work.
    fn name_of(&self, given: Option<StreamKey>, id: usize) -> Arc<str> {
        let given = match given {
            Some((_, Some(thread))) => self.per_thread.get(&thread).map(|&(id, _)| id),
            other => other.map(|(handle, _)| handle.0),
        };
        given.and_then(|given| self.streams.get(&given)).unwrap_or(&self.streams[&id]).name.clone()
    }

    /// An access by the host, now, and what it comes after. `None` unless races are checked.
    pub(super) fn act_as_host(
        &mut self,
        operation: &str,
        site: &'static Location<'static>,
    ) -> Option<(Arc<Actor>, Clock)> {
        let host = self.host.as_mut().filter(|_| self.checks_races)?;
        self.calls += 1;
        let step = Step { stream: HOST, number: self.calls };
        host.include(step);
        let actor =
            Actor { sequence: self.calls, step, operation: operation.into(), stream: None, site };
        Some((Arc::new(actor), host.clone()))
    }

    pub(super) fn checks_races(&self) -> bool {
        self.checks_races
    }

    pub(super) fn shuffler(&self) -> Option<Arc<Shuffler>> {
        self.shuffler.clone()
    }

    /// Says that the host waits for these marks.
    pub(super) fn demand(&self, marks: &[Arc<Mark>]) {
        if let Some(shuffler) = &self.shuffler {
            marks.iter().for_each(|mark| shuffler.let_go_through(mark.step));
        }
    }

    /// Says that the host has seen these marks passed.
    pub(super) fn learn(&mut self, marks: &[Arc<Mark>]) {
        if let Some(host) = self.host.as_mut().filter(|_| !callback::is_observing()) {
            marks.iter().for_each(|mark| host.join(&mark.clock));
        }
    }

    /// Whether a mark is passed, as far as may be known without waiting. If timing could teach the
    /// host anything, it would hide races, and change a seed's schedule.
    pub(super) fn is_settled(&self, mark: &Mark) -> bool {
        self.host.as_ref().map_or(mark.passed.get().is_some(), |host| host.covers(mark.step))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clocks_do_not_grow_with_streams_that_are_gone() {
        let mut streams = Streams::new(Arc::default(), Checks { races: true, shuffle: None });
        for _ in 0..100 {
            let id = streams.create("brief", StreamTraits::default()).unwrap();
            let end = streams.push(id, streams.predecessors(id), None);
            end.passed.wait();
            assert!(!streams.is_settled(&end) && id == 3);
            streams.learn(&[end]);
            streams.destroy(id);
        }
    }
}
