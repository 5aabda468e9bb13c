//! Counts the copies that were taken, and those that went to the driver.

use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{fmt, io};

use memmap2::MmapRaw;
use serde::Serialize;

use crate::trace::words::{rate, size};

macro_rules! reasons {
    ($($name:ident: $words:literal,)*) => {
        /// Why the driver does a copy. It displays as the end of a sentence about such copies.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
        #[serde(rename_all = "kebab-case")]
        pub enum Reason {
            $(#[doc = $words] $name,)*
        }

        const REASONS: &[Reason] = &[$(Reason::$name),*];

        impl fmt::Display for Reason {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$name => $words,)* })
            }
        }
    };
}
reasons! {
    Small: "too small to gain",
    OneCore: "the process has one core, and staging needs more",
    Pinned: "the memory is pinned already",
    PartlyRegistered: "the memory is registered in part",
    Managed: "the memory is managed",
    NotOverLink: "not between the host and a GPU",
    Array: "to or from a CUDA array",
    Invalid: "a pointer or a size looks wrong",
    Capturing: "a graph was being captured",
    Context: "in no context, a green one, or another than the memory's",
    Forked: "in a forked child",
    StagingFailed: "staging failed, or lacked pinned memory or threads",
    Observed: "only observed, as asked",
}

/// The counters of one process, or of all that have mapped one file.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Tally {
    /// Copies and bytes.
    taken: [AtomicU64; 2],
    passed: [[AtomicU64; 2]; REASONS.len()],
    nanoseconds: AtomicU64,
    recordings: AtomicU64,
}

/// Some copies.
#[derive(Clone, Copy, Debug)]
pub struct Count {
    /// Their number.
    pub copies: u64,
    /// Their size together.
    pub bytes: u64,
}

/// A [`Tally`] at one moment. It displays as a few lines.
#[derive(Clone, Debug)]
pub struct Counts {
    /// What gpuferry has copied.
    pub taken: Count,
    /// The time that threads spent in those calls, with the waits for earlier work.
    pub taken_time: Duration,
    /// What the driver was given, for each reason that occurred.
    pub passed: Vec<(Reason, Count)>,
    /// How many recordings have begun and have not been saved.
    pub unsaved_recordings: u64,
}

impl Tally {
    /// Maps the counters in a file, for the rest of the process's life. An empty file has zeros.
    pub fn shared(file: &File) -> io::Result<&'static Self> {
        // Another process may be counting, so the length is never cut.
        if file.metadata()?.len() < size_of::<Self>() as u64 {
            io::Write::write_all(&mut &*file, &[0; size_of::<Self>()])?;
        }
        let mapping = std::mem::ManuallyDrop::new(MmapRaw::map_raw(file)?);
        // SAFETY: the mapping is long enough, aligned and never unmapped, and any bytes are valid atomics.
        Ok(unsafe { &*mapping.as_ptr().cast() })
    }

    /// Counts a copy that gpuferry did.
    pub fn add_taken(&self, bytes: usize, time: Duration) {
        add(&self.taken, bytes);
        self.nanoseconds.fetch_add(time.as_nanos() as u64, Ordering::Relaxed);
    }

    /// Counts one that the driver was given.
    #[inline]
    pub fn add_passed(&self, reason: Reason, bytes: usize) {
        add(&self.passed[reason as usize], bytes);
    }

    /// Notes that so many recordings have begun, or with a negative number that they have been saved.
    pub fn add_recordings(&self, count: i64) {
        self.recordings.fetch_add(count as u64, Ordering::Relaxed);
    }

    /// Starts again from zero.
    pub fn clear(&self) {
        let counters = self.passed.iter().chain([&self.taken]).flatten();
        for counter in counters.chain([&self.nanoseconds, &self.recordings]) {
            counter.store(0, Ordering::Relaxed);
        }
    }

    /// What it has counted so far.
    pub fn counts(&self) -> Counts {
        let load = |counter: &AtomicU64| counter.load(Ordering::Relaxed);
        let count =
            |[copies, bytes]: &[AtomicU64; 2]| Count { copies: load(copies), bytes: load(bytes) };
        let passed = REASONS.iter().copied().zip(self.passed.iter().map(count));
        Counts {
            taken: count(&self.taken),
            taken_time: Duration::from_nanos(load(&self.nanoseconds)),
            passed: passed.filter(|(_, count)| count.copies > 0).collect(),
            unsaved_recordings: load(&self.recordings),
        }
    }
}

#[inline]
fn add([copies, all_bytes]: &[AtomicU64; 2], bytes: usize) {
    copies.fetch_add(1, Ordering::Relaxed);
    all_bytes.fetch_add(bytes as u64, Ordering::Relaxed);
}

impl Counts {
    /// Whether there was no copy at all.
    pub fn is_empty(&self) -> bool {
        self.taken.copies == 0 && self.passed.is_empty()
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let noun = if self.copies == 1 { "copy" } else { "copies" };
        write!(f, "{} in {} {noun}", size(self.bytes as f64), self.copies)
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            return f.write_str("gpuferry: saw no copy between the host and a GPU");
        } else if self.taken.copies == 0 {
            f.write_str("gpuferry: took no copy")?;
        } else {
            let speed = rate(self.taken.bytes as f64 / self.taken_time.as_secs_f64().max(1e-9));
            write!(f, "gpuferry: took {}, at {speed}", self.taken)?;
        }
        self.passed.iter().try_for_each(|(reason, count)| {
            write!(f, "\ngpuferry: passed {count} to the driver: {reason}")
        })
    }
}
