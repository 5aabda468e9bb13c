//! Saves tensors in a safetensors file, at once or in the background.

mod future;
mod header;
mod interrupts;
mod order;
mod queue;
mod snapshot;
mod tensor;
mod writer;

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::path::Path;

use safetensors::Dtype;

pub use self::future::SaveFuture;
use self::interrupts::Interrupts;
use self::order::SaveOrder;
use self::snapshot::Snapshot;
use self::tensor::{Source, Tensor};
use self::writer::Contents;
use super::structure::Structure;
use super::{dtype, locate};
use crate::backend::{Access, callback};
use crate::element::Convertible;
use crate::error::{Error, Result, quoted};
use crate::host::output_file::OutputFile;
use crate::layout::RawArray;
use crate::memory::DeviceView;
use crate::stream::Stream;

/// Tensors to save in one safetensors file. They may be on the host and on any devices.
///
/// The file gets its name only when it is whole and on the disk. So an error or a kill leaves any
/// earlier file of that name as it was. Saves to one path replace its file in the order of their calls.
///
/// ```
/// # let stream = gpuferry::Device::auto()?.stream()?;
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("step-100.safetensors");
/// let mut weights = stream.upload(&[1.0f32; 6])?;
/// let mut checkpoint = gpuferry::Checkpoint::new();
/// checkpoint.add("weights", &[2, 3], &weights, &stream)?.add_host("step", &[], &[100u64])?;
/// let saving = checkpoint.save_async(&path)?;
/// stream.fill(&mut weights, 2.0)?; // The file still gets the ones.
/// saving.wait()?;
/// # Ok::<(), gpuferry::Error>(())
/// ```
#[derive(Default)]
#[must_use = "nothing is written until `save` or `save_async`"]
pub struct Checkpoint<'a> {
    tensors: Vec<Tensor>,
    names: HashSet<String>,
    sources: Vec<Source<'a>>,
    metadata: BTreeMap<String, String>,
    structure: Option<Structure>,
    snapshot_on_host: bool,
    interrupts: Interrupts<'a>,
}

impl<'a> Checkpoint<'a> {
    /// One without tensors.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tensor whose elements are on the device, in row-major order. The file gets the values
    /// that they have after the work that is on `stream` when you save.
    pub fn add<T: Convertible>(
        &mut self,
        name: &str,
        shape: &[usize],
        elements: impl Into<DeviceView<'a, T>>,
        stream: &'a Stream,
    ) -> Result<&mut Self> {
        let region = elements.into().elements().region;
        let array = RawArray::on_device(region.address, shape, size_of::<T>());
        check_count(name, shape, region.bytes / size_of::<T>())?;
        let source = self.push(name, dtype::of_element(T::TYPE), array, Some(stream))?;
        self.sources[source.expect("it has a stream")].uses.push(region.used(Access::Read));
        Ok(self)
    }

    /// Adds a tensor whose elements are on the host, in row-major order.
    pub fn add_host<T: Convertible>(
        &mut self,
        name: &str,
        shape: &[usize],
        elements: &'a [T],
    ) -> Result<&mut Self> {
        let array = RawArray::on_host(elements.as_ptr().expose_provenance(), shape, size_of::<T>());
        check_count(name, shape, elements.len())?;
        self.push(name, dtype::of_element(T::TYPE), array, None).map(|_| self)
    }

    /// Adds another library's array, with any strides and byte order, or converted. `dtype` is the
    /// format's name of its type, such as `BF16`. An array on a device needs a stream of that device.
    ///
    /// # Safety
    /// Earlier work on the array is on that stream, or has ended. The array can be read, and nothing
    /// writes it, until the call that saves has returned. After `save_async`, even one that fails,
    /// that holds for device memory until the stream has done the work that it has at that point.
    pub unsafe fn add_raw(
        &mut self,
        name: &str,
        dtype: &str,
        array: &RawArray,
        stream: Option<&'a Stream>,
    ) -> Result<&mut Self> {
        array.check_is_in_memory()?;
        let bytes = array.element_bytes();
        let problem = match dtype::named(dtype) {
            _ if array.has_taken_rows() => "is from take_rows; copy the rows first".into(),
            _ if array.is_on_device() && stream.is_none() => "is on a device; give a stream".into(),
            Some(dtype) if Some(dtype.bitsize()) == bytes.checked_mul(8) => {
                let stream = stream.filter(|_| array.is_on_device());
                return self.push(name, dtype, array.clone(), stream).map(|_| self);
            }
            _ => format!(
                "has elements of {bytes} bytes, and {} is no such type; name one of the format's",
                quoted(dtype)
            ),
        };
        Err(refusal(name, problem))
    }

    /// Adds an entry to the header's `__metadata__`. Keys that begin with `gpuferry.checkpoint` are
    /// refused when you save.
    pub fn metadata(&mut self, key: impl Into<String>, value: impl Into<String>) -> &mut Self {
        self.metadata.insert(key.into(), value.into());
        self
    }

    /// Stores how the tensors are nested, for [`ModelFiles::structure`](crate::ModelFiles::structure).
    pub fn structure(&mut self, structure: Structure) -> &mut Self {
        self.structure = Some(structure);
        self
    }

    /// Has [`save_async`](Self::save_async) take no device memory, and wait for a download instead.
    pub fn snapshot_on_host(&mut self, on_host: bool) -> &mut Self {
        self.snapshot_on_host = on_host;
        self
    }

    /// The call that saves then calls `check_interrupt` about every 50 ms, and once more before nothing can be
    /// undone. Its error ends that call, and nothing is saved.
    #[doc(hidden)]
    pub fn interruptible(&mut self, check_interrupt: impl FnMut() -> Result<()> + 'a) -> &mut Self {
        self.interrupts = Interrupts::new(check_interrupt);
        self
    }

    /// Writes the file, and returns once it is on the disk. It takes 16 MiB of the host's memory.
    #[track_caller]
    pub fn save(mut self, path: impl AsRef<Path>) -> Result<()> {
        let (order, header) = self.prepare(path.as_ref())?;
        self.write_here(&order, header)
    }

    /// Takes a snapshot of the tensors, which a thread of gpuferry's then writes. Later work on the
    /// tensors can't change the file. The process waits for pending saves when it exits.
    ///
    /// The snapshot of a device's tensors is a copy within that device, which the call doesn't wait
    /// for. If the pending snapshots would then be larger than the memory that stays free, it goes to
    /// the host instead, and the call waits for that. If the host has no room either, the call waits
    /// for earlier saves, and at worst writes the file itself.
    #[track_caller]
    pub fn save_async(mut self, path: impl AsRef<Path>) -> Result<SaveFuture> {
        let (order, header) = self.prepare(path.as_ref())?;
        loop {
            let pending = queue::pending();
            let snapshot = Snapshot {
                sources: &self.sources,
                on_host: self.snapshot_on_host,
                pending_bytes: pending.iter().map(|save| save.bytes).sum(),
            };
            let has_place = pending.len() < queue::MOST_PENDING;
            // SAFETY: the borrows and the promises of the calls that added them.
            if has_place && unsafe { snapshot.take(&mut self.tensors, &mut self.interrupts) }? {
                self.interrupts.check_now()?;
                let contents = Contents::new(header, self.tensors, &self.sources)?;
                // SAFETY: each tensor owns its snapshot, which nothing else writes.
                return unsafe { queue::push(order, contents) }.map(SaveFuture);
            }
            let Some(oldest) = pending.first() else {
                return self
                    .write_here(&order, header)
                    .map(|()| SaveFuture::ended(order.destination));
            };
            self.interrupts.wait_until(|| Ok(oldest.has_ended()))?;
        }
    }

    /// Gives the position of the tensor's stream among the sources.
    fn push(
        &mut self,
        name: &str,
        dtype: Dtype,
        array: RawArray,
        stream: Option<&'a Stream>,
    ) -> Result<Option<usize>> {
        header::check_tensor(name, &array).map_err(|problem| refusal(name, problem))?;
        if !self.names.insert(name.into()) {
            return Err(refusal(name, "is there already; give each a name of its own".into()));
        }
        let source = stream.map(|stream| {
            let known = self.sources.iter().position(|known| std::ptr::eq(known.stream, stream));
            known.unwrap_or_else(|| {
                self.sources.push(Source { stream, uses: Vec::new() });
                self.sources.len() - 1
            })
        });
        self.tensors.push(Tensor { name: name.into(), dtype, array, source, snapshot: None });
        Ok(source)
    }

    /// Checks all that it can, and puts the tensors in the file's order. Gives the header too.
    fn prepare(&mut self, path: &Path) -> Result<(SaveOrder, Vec<u8>)> {
        callback::forbid()?;
        if locate::names_an_index(path) {
            let problem =
                "a name that ends in .json is for an index of shards; end it in .safetensors";
            return Err(Error::invalid("path", problem));
        }
        for Source { stream, uses } in &self.sources {
            stream.queue.wait_for_dependencies(uses)?;
        }
        if let Some(structure) = &self.structure {
            structure.check(&|name| self.names.contains(name)).map_err(|problem| {
                Error::invalid("checkpoint", format!("its structure {problem}; mend that"))
            })?;
        }
        let metadata = std::mem::take(&mut self.metadata);
        let header = header::lay_out(&mut self.tensors, metadata, self.structure.as_ref())?;
        let destination =
            OutputFile::destination(path).map_err(|error| Error::unwritable(path, error))?;
        Ok((SaveOrder::next(destination), header))
    }

    fn write_here(mut self, order: &SaveOrder, header: Vec<u8>) -> Result<()> {
        let contents = Contents::new(header, self.tensors, &self.sources)?;
        let earlier =
            queue::pending().into_iter().rfind(|save| save.destination == order.destination);
        self.interrupts
            .wait_until(|| Ok(earlier.as_ref().is_none_or(|earlier| earlier.has_ended())))?;
        // SAFETY: the borrows and the promises of the calls that added the tensors.
        unsafe { contents.write(order, &mut self.interrupts) }
    }
}

impl fmt::Debug for Checkpoint<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Checkpoint({} tensors)", self.tensors.len())
    }
}

fn check_count(name: &str, shape: &[usize], count: usize) -> Result<()> {
    if shape.iter().fold(1usize, |product, &extent| product.saturating_mul(extent)) == count {
        return Ok(());
    }
    Err(refusal(name, format!("has {count} elements, which don't make shape {shape:?}; mend one")))
}

fn refusal(name: &str, problem: String) -> Error {
    Error::invalid("tensor", format!("{} {problem}", quoted(name)))
}
