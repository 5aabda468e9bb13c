//! The index that says which shard holds each tensor.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::{Component, Path};

use serde::Deserialize;

use super::header::{Header, LARGEST_HEADER, brief};
use super::other_formats::{self, BYTE_ORDER_MARK};
use crate::error::{Error, Result, quoted};
use crate::input_file::InputFile;

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// The header of each shard, with just the tensors that the index assigns to it.
pub(super) fn read_shards(path: &Path) -> Result<Vec<Header>> {
    let (index, mut shards) = (read(path)?, BTreeMap::<&str, BTreeSet<&str>>::new());
    for (tensor, shard) in &index.weight_map {
        shards.entry(shard).or_default().insert(tensor);
    }
    let header = |(shard, mut tensors): (&str, BTreeSet<&str>)| {
        let refuse = |tensor: Option<&&str>, problem: &str| {
            Error::in_file(path, tensor.copied(), format!("its shard {} {problem}", quoted(shard)))
        };
        // The name is what counts: in Hugging Face's cache, each shard is a link out of the folder.
        if !Path::new(shard)
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        {
            let problem = "lies outside the index's folder; move it there, and mend the index";
            return Err(refuse(tensors.first(), problem));
        }
        let mut header = match InputFile::open(&path.with_file_name(shard)) {
            Err(Error::Unreadable { error, .. }) if error.kind() == ErrorKind::NotFound => {
                return Err(refuse(
                    tensors.first(),
                    "is missing; download it to the index's folder",
                ));
            }
            file => Header::read(file?)?,
        };
        header.tensors.retain(|tensor| tensors.remove(tensor.name()));
        match tensors.first() {
            None => Ok(header),
            lacking => Err(refuse(
                lacking,
                "doesn't hold it; get the index and the shards from one revision",
            )),
        }
    };
    shards.into_iter().map(header).collect()
}

fn read(path: &Path) -> Result<Index> {
    let file = InputFile::open(path)?;
    if file.bytes > LARGEST_HEADER {
        let problem = format!(
            "it has {} bytes, and the limit for an index is 100 MB; check that it is one",
            file.bytes
        );
        return Err(Error::in_file(path, None, problem));
    }
    let mut json = vec![0; file.bytes];
    file.read(0, &mut json)?;
    serde_json::from_slice(json.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&json)).map_err(|error| {
        let problem = format!(
            "it is no index of shards ({}); give model.safetensors.index.json, or its folder",
            brief(&error)
        );
        Error::in_file(path, None, other_formats::recognise(&json).map_or(problem, String::from))
    })
}
