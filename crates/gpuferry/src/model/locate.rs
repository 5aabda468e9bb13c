//! Finds the file that a model begins with.
#![forbid(unsafe_code)]

use std::path::{Path, PathBuf};

use crate::error::{Error, Result, quoted};

const USUAL_NAMES: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];
/// An index comes first, as its shards have the other ending.
const ENDINGS: [&str; 2] = [".safetensors.index.json", ".safetensors"];
const PICKLE_ENDINGS: [&str; 4] = [".bin", ".pt", ".pth", ".ckpt"];

pub(super) enum Entry {
    File(PathBuf),
    Index(PathBuf),
}

pub(super) fn entry(path: &Path) -> Result<Entry> {
    let path = if path.is_dir() { in_folder(&snapshot_of(path)?)? } else { path.into() };
    let is_index = names_an_index(&path);
    Ok(if is_index { Entry::Index(path) } else { Entry::File(path) })
}

/// For a model's folder in Hugging Face's cache, its main revision or its only one. Otherwise itself.
fn snapshot_of(folder: &Path) -> Result<PathBuf> {
    let snapshots = folder.join("snapshots");
    if !(snapshots.is_dir() && folder.join("blobs").is_dir()) {
        return Ok(folder.into());
    }
    let main = std::fs::read_to_string(folder.join("refs/main")).unwrap_or_default();
    let revisions = names_in(&snapshots)?;
    match (revisions.iter().find(|&name| name == main.trim()), &revisions[..]) {
        (Some(revision), _) | (None, [revision]) => Ok(snapshots.join(revision)),
        (None, []) => Err(Error::in_file(&snapshots, None, "it is empty; download the model")),
        _ => {
            let problem = format!(
                "it has {} revisions, and none is the main one; name the folder of one",
                revisions.len()
            );
            Err(Error::in_file(&snapshots, None, problem))
        }
    }
}

fn in_folder(folder: &Path) -> Result<PathBuf> {
    let names = names_in(folder)?;
    let ending_in = |ending: &str| {
        Vec::from_iter(names.iter().filter(|name| name.to_ascii_lowercase().ends_with(ending)))
    };
    if let Some(usual) =
        USUAL_NAMES.into_iter().find(|usual| names.iter().any(|name| name == usual))
    {
        return Ok(folder.join(usual));
    }
    let candidates = ENDINGS.into_iter().map(ending_in).find(|found| !found.is_empty());
    let problem = match candidates.as_deref().unwrap_or_default() {
        [shard, ..] if is_one_of_several(shard) => {
            match ending_in(".json").into_iter().find(|name| name.contains(".safetensors.")) {
                Some(index) => format!("it has only a variant's index; name {}", quoted(index)),
                None => format!(
                    "it has the shard {}, but no index; download model.safetensors.index.json too",
                    quoted(shard)
                ),
            }
        }
        [only] => return Ok(folder.join(only)),
        [first, second, ..] => format!(
            "it has several models, such as {} and {}; name one",
            quoted(first),
            quoted(second)
        ),
        [] => match PICKLE_ENDINGS.into_iter().flat_map(ending_in).next() {
            Some(pickle) => format!(
                "it has no .safetensors file, and {} is likely a pickle; convert that to safetensors",
                quoted(pickle)
            ),
            None => "it has no .safetensors file; name the folder that holds the model".into(),
        },
    };
    Err(Error::in_file(folder, None, problem))
}

/// As `model-00001-of-00003.safetensors` is.
fn is_one_of_several(name: &str) -> bool {
    let count = name.strip_suffix(".safetensors").and_then(|stem| stem.rsplit_once("-of-"));
    count.and_then(|(_, count)| count.parse::<usize>().ok()).is_some_and(|count| count > 1)
}

/// Sorted, and without hidden ones, such as those that macOS leaves beside each file.
fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = folder.read_dir().and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let entries = entries.map_err(|error| Error::unreadable(folder, error))?;
    let names = entries.into_iter().filter_map(|entry| entry.file_name().into_string().ok());
    let mut names = Vec::from_iter(names.filter(|name| !name.starts_with('.')));
    names.sort();
    Ok(names)
}

pub(super) fn names_an_index(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json"))
}
