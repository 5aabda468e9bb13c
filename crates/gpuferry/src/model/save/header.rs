//! Chooses where each tensor lies in a file, and makes the header that says so.
#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::collections::BTreeMap;

use safetensors::tensor::TensorInfo;
use serde::Serializer;
use serde::ser::SerializeMap;

use super::tensor::Tensor;
use crate::error::{Error, Result, quoted};
use crate::layout::RawArray;
use crate::model::header::{LARGEST_HEADER, METADATA, MOST_AXES, PREFIX_BYTES, bits_of};
use crate::model::structure::{RESERVED_PREFIX, Structure};

/// No element is larger.
const ALIGNMENT: usize = 8;

/// What would keep a file with this tensor from being read, if anything.
pub(super) fn check_tensor(name: &str, array: &RawArray) -> Result<(), String> {
    let shape = array.shape();
    if name == METADATA {
        Err("is the format's name for the metadata; give the tensor another".into())
    } else if shape.len() > MOST_AXES {
        Err(format!("has {} axes, and the limit is {MOST_AXES}; reshape it", shape.len()))
    } else if bits_of(8 * array.element_bytes(), shape).is_none() {
        Err(format!("has shape {shape:?}, which overflows; give a smaller one"))
    } else {
        Ok(())
    }
}

/// Sorts the tensors into the file's order, and gives all that comes before their bytes.
pub(super) fn lay_out(
    tensors: &mut [Tensor],
    mut metadata: BTreeMap<String, String>,
    structure: Option<&Structure>,
) -> Result<Vec<u8>> {
    if let Some(key) = metadata.keys().find(|key| key.starts_with(RESERVED_PREFIX)) {
        let problem = format!("the key {} is gpuferry's own; leave it out", quoted(key));
        return Err(Error::invalid("metadata", problem));
    }
    let too_large = |problem| Error::invalid("checkpoint", problem);
    let mut sizes = tensors.iter().map(|tensor| tensor.array.bytes());
    if sizes.try_fold(0, isize::checked_add_unsigned).is_none() {
        return Err(too_large("its tensors are too large for any file; save fewer".into()));
    }
    metadata.extend(structure.into_iter().flat_map(Structure::to_metadata));
    // The format allows no gaps. In this order each tensor is aligned, and most keep their places.
    tensors.sort_by_key(|tensor| Reverse((tensor.array.bytes() | ALIGNMENT).trailing_zeros()));
    let mut header = vec![0; PREFIX_BYTES];
    write_json(&mut header, tensors, &metadata).expect("strings and numbers make valid JSON");
    header.resize(header.len().next_multiple_of(ALIGNMENT), b' ');
    let len = header.len() - PREFIX_BYTES;
    if len > LARGEST_HEADER {
        return Err(too_large(format!(
            "its header would have {len} bytes, and the limit is 100 MB; store long lists and texts as arrays, or save several files"
        )));
    }
    header[..PREFIX_BYTES].copy_from_slice(&(len as u64).to_le_bytes());
    Ok(header)
}

fn write_json(
    header: &mut Vec<u8>,
    tensors: &[Tensor],
    metadata: &BTreeMap<String, String>,
) -> serde_json::Result<()> {
    let (mut serializer, mut end) = (serde_json::Serializer::new(header), 0);
    let mut entries = serializer.serialize_map(None)?;
    if !metadata.is_empty() {
        entries.serialize_entry(METADATA, metadata)?;
    }
    for Tensor { name, dtype, array, .. } in tensors {
        let data_offsets = (end, end + array.bytes());
        let info = TensorInfo { dtype: *dtype, shape: array.shape().into(), data_offsets };
        entries.serialize_entry(name, &info)?;
        end = data_offsets.1;
    }
    entries.end()
}
