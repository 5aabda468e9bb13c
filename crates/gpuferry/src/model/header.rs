//! The header of one safetensors file. The crate `safetensors` knows its entries. Its own checks
//! name no tensor, and need the whole file in memory.
#![forbid(unsafe_code)]

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::sync::Arc;

use safetensors::tensor::TensorInfo;
use serde::Deserializer;
use serde::de::{MapAccess, Visitor};
use serde_json::value::RawValue;

use super::tensor::StoredTensor;
use super::{dtype, other_formats};
use crate::error::{Error, Result, quoted};
use crate::input_file::InputFile;

/// The format's own limit. It serves for an index too.
pub(super) const LARGEST_HEADER: usize = 100_000_000;
/// The header's length comes first, in this many bytes.
pub(super) const PREFIX_BYTES: usize = 8;
/// NumPy's limit.
pub(super) const MOST_AXES: usize = 64;
pub(super) const METADATA: &str = "__metadata__";
const DAMAGED: &str = "the file is damaged, so get it again";
const CUT_SHORT: &str = "the file is cut short, so download or save it again";

pub(super) struct Header {
    /// In the order of their bytes.
    pub(super) tensors: Vec<StoredTensor>,
    pub(super) metadata: BTreeMap<String, String>,
}

impl Header {
    pub(super) fn read(file: InputFile) -> Result<Self> {
        let (json, file) = (read_json(&file)?, Arc::new(file));
        let refuse =
            |tensor: Option<&str>, problem: String| Error::in_file(&file.path, tensor, problem);
        let (start, mut metadata) = (PREFIX_BYTES + json.len(), BTreeMap::new());
        let entries = entries_of(&json).map_err(|error| {
            refuse(None, format!("its header is no JSON object ({}); {DAMAGED}", brief(&error)))
        })?;
        let (mut names, mut infos) = (HashSet::new(), Vec::new());
        for (name, entry) in &entries {
            if !names.insert(name) {
                return Err(refuse(Some(name), format!("the header lists it twice; {DAMAGED}")));
            } else if name == METADATA {
                let read: Option<_> = serde_json::from_str(entry.get()).map_err(|error| {
                    refuse(
                        None,
                        format!(
                            "its metadata is no object of strings ({}); {DAMAGED}",
                            brief(&error)
                        ),
                    )
                })?;
                metadata = read.unwrap_or_default();
            } else {
                let info = check_entry(entry, file.bytes - start);
                infos.push((name, info.map_err(|problem| refuse(Some(name), problem))?));
            }
        }
        infos.sort_by_key(|(_, info)| info.data_offsets);
        check_coverage(&infos, file.bytes - start).map_err(|(name, why)| refuse(name, why))?;
        let tensor = |(name, info): (&String, TensorInfo)| {
            StoredTensor::new(
                name,
                file.clone(),
                start + info.data_offsets.0,
                info.dtype,
                info.shape,
            )
        };
        Ok(Self { tensors: infos.into_iter().map(tensor).collect(), metadata })
    }
}

fn read_json(file: &InputFile) -> Result<Vec<u8>> {
    let start =
        &mut [0; other_formats::SIGNATURE_BYTES][..file.bytes.min(other_formats::SIGNATURE_BYTES)];
    file.read(0, start)?;
    let len = start.first_chunk().map(|&prefix| u64::from_le_bytes(prefix) as usize);
    let problem = match len {
        None => format!("it has only {} bytes; {CUT_SHORT}", file.bytes),
        Some(len) if len > LARGEST_HEADER => format!(
            "its header would have {len} bytes, and the limit is 100 MB; check that it is a safetensors file"
        ),
        Some(len) if len > file.bytes - PREFIX_BYTES => format!(
            "its header has {len} bytes, and the whole file only {}; {CUT_SHORT}",
            file.bytes
        ),
        Some(len) => {
            let mut json = vec![0; len];
            file.read(PREFIX_BYTES, &mut json)?;
            // gzip's signature can pass for a length.
            match other_formats::recognise(start) {
                Some(format) if !json.trim_ascii_start().starts_with(b"{") => format.into(),
                _ => return Ok(json),
            }
        }
    };
    // Only now, since a header's length may look like a short signature.
    let problem = other_formats::recognise(start).map_or(problem, String::from);
    Err(Error::in_file(&file.path, None, problem))
}

/// An entry that agrees with itself and lies within the file's `data_bytes`, or else its problem.
fn check_entry(entry: &RawValue, data_bytes: usize) -> Result<TensorInfo, String> {
    let info: TensorInfo = serde_json::from_str(entry.get()).map_err(|error| {
        let fields =
            serde_json::from_str::<BTreeMap<&str, &RawValue>>(entry.get()).unwrap_or_default();
        let dtype =
            fields.get("dtype").and_then(|dtype| serde_json::from_str::<String>(dtype.get()).ok());
        match dtype.filter(|name| dtype::named(name).is_none()) {
            Some(dtype) => format!(
                "its type {} is unknown; save it as another, or update gpuferry",
                quoted(&dtype)
            ),
            None => format!("its entry is not valid ({}); {DAMAGED}", brief(&error)),
        }
    })?;
    let (TensorInfo { dtype, shape, .. }, (begin, end)) = (&info, info.data_offsets);
    if shape.len() > MOST_AXES {
        return Err(format!(
            "it has {} axes, and the limit is {MOST_AXES}; save it with fewer",
            shape.len()
        ));
    }
    let bits = bits_of(dtype.bitsize(), shape);
    let bits = bits.ok_or_else(|| format!("its shape {shape:?} overflows; {DAMAGED}"))?;
    if !bits.is_multiple_of(8) || end.checked_sub(begin) != Some(bits / 8) {
        return Err(format!(
            "shape {shape:?} of {dtype} takes {} bytes, and its offsets are {begin} and {end}; {DAMAGED}",
            bits as f64 / 8.0
        ));
    } else if end > data_bytes {
        return Err(format!(
            "it ends at offset {end}, and the data has {data_bytes} bytes; {CUT_SHORT}"
        ));
    }
    Ok(info)
}

/// The format has no gaps. Bytes that no tensor owns show that others may have been shifted.
fn check_coverage<'a>(
    sorted: &[(&'a String, TensorInfo)],
    data_bytes: usize,
) -> Result<(), (Option<&'a str>, String)> {
    let (mut earlier, mut covered) = ("", 0);
    for &(name, TensorInfo { data_offsets: (begin, end), .. }) in sorted {
        let problem = match begin.cmp(&covered) {
            _ if begin == end => continue,
            Ordering::Less => format!("overlaps {}, which ends at {covered}", quoted(earlier)),
            Ordering::Greater => format!("no tensor has the {} bytes before it", begin - covered),
            Ordering::Equal => {
                (earlier, covered) = (name, end);
                continue;
            }
        };
        return Err((Some(name), format!("it begins at offset {begin}, and {problem}; {DAMAGED}")));
    }
    match data_bytes - covered {
        0 => Ok(()),
        extra => Err((None, format!("it has {extra} bytes after its last tensor; {DAMAGED}"))),
    }
}

/// A tensor's size, unless it overflows. An empty tensor's strides have to fit too.
pub(super) fn bits_of(element_bits: usize, shape: &[usize]) -> Option<usize> {
    let bits = shape.iter().try_fold(element_bits, |bits, &extent| bits.checked_mul(extent.max(1)));
    bits.map(|bits| if shape.contains(&0) { 0 } else { bits })
}

/// Those of a JSON object, unparsed. A map would hide a name that comes twice.
fn entries_of(json: &[u8]) -> serde_json::Result<Vec<(String, &RawValue)>> {
    struct Entries;
    impl<'de> Visitor<'de> for Entries {
        type Value = Vec<(String, &'de RawValue)>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            std::iter::from_fn(|| map.next_entry().transpose()).collect()
        }
    }
    let mut parser = serde_json::Deserializer::from_slice(json);
    let entries = parser.deserialize_map(Entries)?;
    parser.end().map(|()| entries)
}

/// The parser's messages may repeat any amount of the file.
pub(super) fn brief(error: &serde_json::Error) -> String {
    error.to_string().chars().filter(|each| !each.is_control()).take(200).collect()
}
