//! Writes safetensors files, valid or not, and reads them without gpuferry.

use std::path::{Path, PathBuf};

use gpuferry::ElementType;
use serde_json::{Map, json};

use crate::rig::random;

pub struct Tensor {
    pub name: String,
    pub element: ElementType,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Tensor {
    pub fn random(name: impl ToString, element: ElementType, shape: &[usize], seed: u64) -> Self {
        let bytes = random(shape.iter().product::<usize>() * element.bytes(), seed);
        Self { name: name.to_string(), element, shape: shape.into(), bytes }
    }
}

/// They lie in this order and without any alignment. The header sorts them by name.
pub fn save(path: &Path, tensors: &[Tensor]) -> PathBuf {
    let (mut header, mut data) = (Map::new(), Vec::new());
    for Tensor { name, element, shape, bytes } in tensors {
        let (dtype, offsets) =
            (format!("{element:?}").to_uppercase(), [data.len(), data.len() + bytes.len()]);
        header
            .insert(name.clone(), json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}));
        data.extend(bytes);
    }
    std::fs::write(path, file_of(&json!(header).to_string(), &data)).unwrap();
    path.into()
}

/// A tensor's bytes, from a file that the crate `safetensors` accepts.
pub fn read(path: &Path, name: &str) -> Vec<u8> {
    let file = std::fs::read(path).unwrap();
    safetensors::SafeTensors::deserialize(&file).unwrap().tensor(name).unwrap().data().into()
}

pub fn file_of(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}
