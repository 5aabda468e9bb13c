//! Times copies of a few sizes, for a trace's verdict to go by.

use std::collections::btree_map::{BTreeMap, Entry};
use std::ops::DerefMut;
use std::sync::Barrier;
use std::time::Instant;

use parking_lot::Mutex;

use super::Device;
use crate::backend::cpu;
use crate::error::{Error, Result};
use crate::host::{limits, pages};
use crate::info::DeviceKind;
use crate::memory::DeviceBuffer;
use crate::order::{Queue, Urgency};
use crate::route::RouteChoice;
use crate::trace::{Link, LinkTimes};
use crate::transfer::{Destination, Transfer};

const SIZES: [usize; 5] = [4 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20];
/// How many of the sizes to take, and whether with pinned memory, if the earlier attempts lack memory.
const ATTEMPTS: [(usize, bool); 4] = [(5, true), (4, true), (4, false), (3, false)];
/// The fastest counts, since a disturbance only slows, and an idle link may have powered down.
const ROUNDS: usize = 4;

/// The memory and the stream for copies in one direction.
struct Side<'a> {
    device: &'a Device,
    is_upload: bool,
    queue: Queue,
    on_device: DeviceBuffer<u8>,
    /// Pinned, and pageable.
    hosts: [Box<dyn DerefMut<Target = [u8]> + Send>; 2],
}

impl Device {
    /// It is measured once for each GPU and number of workers.
    pub(super) fn link(&self) -> Result<Link> {
        static KNOWN: Mutex<BTreeMap<(Option<usize>, usize), Link>> = Mutex::new(BTreeMap::new());
        Ok(match KNOWN.lock().entry((self.info().ordinal, self.workers())) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(unknown) => unknown.insert(self.measure_link()?).clone(),
        })
    }

    /// It uses a device of its own, whose budget can't hide what the link could do, and whose work
    /// is neither recorded nor checked.
    fn measure_link(&self) -> Result<Link> {
        let (backend, attempts) = match self.info().kind {
            DeviceKind::Cuda => (self.shared.backend.clone(), &ATTEMPTS[..]),
            DeviceKind::Cpu => (cpu::open(Default::default()), &ATTEMPTS[1..]),
        };
        let scratch = Self::builder().workers(self.workers()).pinned_budget(limits::memory() / 4);
        let scratch = scratch.assemble(backend)?;
        let attempt = |&(count, must_pin): &(usize, bool)| {
            let side = |is_upload| Side::new(&scratch, is_upload, SIZES[count - 1], must_pin);
            Ok::<_, Error>((&SIZES[..count], [side(true)?, side(false)?]))
        };
        let (sizes, mut sides) = attempts[1..]
            .iter()
            .fold(attempt(&attempts[0]), |last, next| last.or_else(|_| attempt(next)))?;
        let mut time_size = |&bytes| {
            let [pinned, pageable] = [0, 1].map(|memory| time_ways(&mut sides, memory, bytes));
            Ok(LinkTimes { bytes, pinned: pinned?, ordinary: pageable? })
        };
        let times = sizes.iter().map(&mut time_size).collect::<Result<Vec<_>>>()?;
        Link::try_from(times).map_err(|problem| Error::invalid("link", problem))
    }
}

fn time_ways([up, down]: &mut [Side<'_>; 2], memory: usize, bytes: usize) -> Result<[f64; 3]> {
    let fastest = |times: Vec<f64>| times.into_iter().fold(f64::INFINITY, f64::min);
    let alone = [fastest(up.time(memory, bytes, None)?), fastest(down.time(memory, bytes, None)?)];
    let gate = Barrier::new(2);
    let (ups, downs) = std::thread::scope(|scope| {
        let beside =
            std::thread::Builder::new().spawn_scoped(scope, || up.time(memory, bytes, Some(&gate)));
        let beside = beside.map_err(|error| Error::NoThread { reason: error.to_string() })?;
        let downs = down.time(memory, bytes, Some(&gate));
        let ups = beside.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        ups.and_then(|ups| Ok((ups, downs?)))
    })?;
    let both = fastest(ups.into_iter().zip(downs).map(|(up, down)| up.max(down)).collect());
    Ok([alone[0], alone[1], both])
}

impl<'a> Side<'a> {
    fn new(device: &'a Device, is_upload: bool, bytes: usize, must_pin: bool) -> Result<Self> {
        let pageable = || {
            let mut memory: Vec<u8> = bytemuck::try_zeroed_vec(bytes)
                .map_err(|()| Error::OutOfHostMemory { requested: bytes })?;
            pages::advise_huge(memory.as_mut_ptr(), bytes);
            // Pages that were never written would all be one page of zeros.
            pages::in_parallel(&mut memory, device.workers(), |part| part.fill(1));
            Ok::<_, Error>(Box::new(memory))
        };
        let pinned: Box<dyn DerefMut<Target = [u8]> + Send> = match device.pinned_zeros(bytes) {
            // Where nothing can be pinned, this is all that the link does.
            Err(_) if !must_pin => pageable()?,
            pinned => Box::new(pinned?),
        };
        let queue = Queue::internal(&device.shared.backend, "link")?;
        Ok(Self {
            device,
            is_upload,
            queue,
            on_device: device.zeros(bytes)?,
            hosts: [pinned, pageable()?],
        })
    }

    /// It passes the gate in every round, after an error too, or the other side would wait forever.
    fn time(&mut self, memory: usize, bytes: usize, gate: Option<&Barrier>) -> Result<Vec<f64>> {
        let round = |_| {
            gate.map(Barrier::wait);
            let start = Instant::now();
            self.copy(memory, bytes).map(|()| start.elapsed().as_secs_f64())
        };
        Vec::from_iter((0..ROUNDS).map(round)).into_iter().collect()
    }

    fn copy(&mut self, memory: usize, bytes: usize) -> Result<()> {
        let (mut host, mut there) =
            (&mut self.hosts[memory][..bytes], self.on_device.slice_mut(..bytes)?);
        let mut ends = [Destination::endpoint(&mut host)?, Destination::endpoint(&mut there)?];
        if !self.is_upload {
            ends.reverse();
        }
        let tag = self.device.tag("link", &self.queue);
        let resources = self.device.resources(&tag);
        Transfer::plan(&ends[0], &ends[1], RouteChoice::Auto, Urgency::Bulk, resources)?
            .run(&self.queue)
            .map(drop)
    }
}
