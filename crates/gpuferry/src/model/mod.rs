//! Models and checkpoints in safetensors files. Stored tensors are sources that the engine's workers read.

mod dtype;
mod header;
mod index;
mod load;
mod locate;
mod other_formats;
mod save;
mod structure;
mod tensor;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::header::Header;
use self::locate::Entry;
pub use self::save::{Checkpoint, SaveFuture};
pub use self::structure::Structure;
pub use self::tensor::StoredTensor;
use crate::error::{Error, Result, quoted};
use crate::input_file::InputFile;

/// An open model in the safetensors format: one file, or several shards with an index.
///
/// Opening reads and checks the headers. [`Stream::load`](crate::Stream::load) then moves any of
/// the tensors, or parts of them, to the device.
///
/// ```no_run
/// # let stream = gpuferry::Device::auto()?.stream()?;
/// let model = gpuferry::ModelFiles::open("gpt2")?;
/// let buffers = stream.load(model.tensors())?;
/// for (tensor, buffer) in model.tensors().iter().zip(&buffers) {
///     println!("{} of shape {:?} is at {:#x}", tensor.name(), tensor.shape(), buffer.device_ptr());
/// }
/// # Ok::<(), gpuferry::Error>(())
/// ```
pub struct ModelFiles {
    path: PathBuf,
    tensors: Vec<StoredTensor>,
    positions: HashMap<Arc<str>, usize>,
    metadata: BTreeMap<String, String>,
}

impl ModelFiles {
    /// Opens a `.safetensors` file, the `.json` index of shards, or a folder that holds either. That
    /// may be a model's folder in Hugging Face's cache, or one of its snapshots.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let (path, headers) = match locate::entry(path.as_ref())? {
            Entry::File(path) => (path.clone(), vec![Header::read(InputFile::open(&path)?)?]),
            Entry::Index(path) => (path.clone(), index::read_shards(&path)?),
        };
        let (mut tensors, mut metadata) = (Vec::new(), BTreeMap::new());
        for mut header in headers {
            tensors.append(&mut header.tensors);
            metadata.extend(header.metadata);
        }
        let positions = tensors.iter().map(|tensor| tensor.name.clone()).zip(0..).collect();
        Ok(Self { path, tensors, positions, metadata })
    }

    /// The file or the index that was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// All of them, in the order in which they lie in the files. They load fastest in that order.
    pub fn tensors(&self) -> &[StoredTensor] {
        &self.tensors
    }

    /// The one with this name, or else [`Error::MissingTensor`].
    pub fn tensor(&self, name: &str) -> Result<&StoredTensor> {
        let found = self.positions.get(name).map(|&position| &self.tensors[position]);
        found.ok_or_else(|| {
            let mut names = self.tensors.iter().map(StoredTensor::name);
            // Models are often saved with a prefix more or fewer.
            let extends = |long: &str, short| {
                long.strip_suffix(short).is_some_and(|prefix| prefix.ends_with('.'))
            };
            let hint = match names.find(|&known| extends(known, name) || extends(name, known)) {
                Some(similar) => format!("it has {}", quoted(similar)),
                None => format!("choose one of its {}", self.tensors.len()),
            };
            Error::MissingTensor { path: (*self.path).into(), name: name.into(), hint: hint.into() }
        })
    }

    /// The headers' `__metadata__`. Where shards differ, the last one counts.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// What [`Checkpoint::structure`] stored, or `None` for a plain model.
    pub fn structure(&self) -> Result<Option<Structure>> {
        Structure::from_metadata(&self.metadata, &|name| self.positions.contains_key(name))
            .map_err(|problem| Error::in_file(&self.path, None, problem))
    }
}

impl fmt::Debug for ModelFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ModelFiles({:?}, {} tensors)", self.path, self.tensors.len())
    }
}
