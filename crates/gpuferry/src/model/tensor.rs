//! One tensor of a model, or a part of one, as it lies in its file.
#![forbid(unsafe_code)]

use std::fmt;
use std::ops::{Range, RangeBounds};
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;

use super::dtype;
use crate::element::ElementType;
use crate::error::{Error, Result, quoted};
use crate::input_file::InputFile;
use crate::layout::{RawArray, ranges};

/// A tensor in a file of [`ModelFiles`](crate::ModelFiles), or a part of one. It keeps its file open.
#[derive(Clone)]
pub struct StoredTensor {
    pub(super) name: Arc<str>,
    file: Arc<InputFile>,
    dtype: Dtype,
    /// In the file, of its first element. All its elements lie within the file.
    offset: usize,
    shape: Vec<usize>,
    /// In elements.
    strides: Vec<usize>,
    loaded_as: Option<ElementType>,
}

impl StoredTensor {
    /// The header has been checked.
    pub(super) fn new(
        name: &str,
        file: Arc<InputFile>,
        offset: usize,
        dtype: Dtype,
        shape: Vec<usize>,
    ) -> Self {
        let stride = |axis: usize| shape[axis + 1..].iter().map(|&extent| extent.max(1)).product();
        let strides = (0..shape.len()).map(stride).collect();
        Self { name: name.into(), file, dtype, offset, shape, strides, loaded_as: None }
    }

    /// Its name in the model.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The file that holds it.
    pub fn path(&self) -> &Path {
        &self.file.path
    }

    /// The type of its elements in the file, by the format's name, such as `BF16` or `F8_E4M3`.
    pub fn dtype(&self) -> String {
        self.dtype.to_string()
    }

    /// The same, if it is one that can be converted.
    pub fn element_type(&self) -> Option<ElementType> {
        dtype::to_element(self.dtype)
    }

    /// Its extent along each axis. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its size once it is loaded.
    pub fn bytes(&self) -> usize {
        let bits = self.loaded_as.map_or(self.dtype.bitsize(), |element| 8 * element.bytes());
        self.shape.iter().fold(bits, |bits, &extent| bits.saturating_mul(extent)) / 8
    }

    /// The part in a range of one axis, as tensor parallelism needs. Only that part is loaded.
    pub fn slice(&self, axis: usize, range: impl RangeBounds<usize>) -> Result<Self> {
        let extent = self.extent(axis)?;
        let Range { start, end } = ranges::within(range, extent).map_err(|error| match error {
            Error::OutOfBounds { start, end, .. } => self.refusal(format_args!(
                "has no range {start}..{end} along axis {axis}; give one within 0..{extent}"
            )),
            other => other,
        })?;
        let mut part = self.clone();
        part.shape[axis] = end - start;
        if start < end {
            part.offset += start * self.strides[axis] * (self.dtype.bitsize() / 8);
        }
        Ok(part)
    }

    /// Every `step`th index of one axis, from the first on.
    pub fn step(&self, axis: usize, step: usize) -> Result<Self> {
        let (extent, mut part) = (self.extent(axis)?, self.clone());
        if step == 0 {
            return Err(
                self.refusal(format_args!("can't take a step of 0; give one of at least 1"))
            );
        }
        part.shape[axis] = extent.div_ceil(step);
        part.strides[axis] *= if step < extent { step } else { 1 };
        Ok(part)
    }

    /// One index of an axis, without that axis.
    pub fn select(&self, axis: usize, index: usize) -> Result<Self> {
        let mut part = self.slice(axis, index..=index)?;
        part.shape.remove(axis);
        part.strides.remove(axis);
        Ok(part)
    }

    /// The same, to be loaded as another type by the rules of [`Converted`](crate::Converted).
    pub fn converted(&self, to: ElementType) -> Result<Self> {
        if self.element_type().is_none() {
            return Err(self.refusal(format_args!("can't be converted; load it as it is")));
        }
        Ok(Self { loaded_as: Some(to), ..self.clone() })
    }

    /// Describes it as the source of a copy in a [`Batch`](crate::Batch), which can load it into
    /// another library's memory, or without waiting. If its elements are smaller than a byte, those
    /// of the array are bytes, along its last axis or else along a single one.
    pub fn array(&self) -> Result<RawArray> {
        let (bits, file) = (self.dtype.bitsize(), self.file.clone());
        if bits < 8 {
            let shape = match self.shape.split_last() {
                Some((last, others)) if (last * bits).is_multiple_of(8) => {
                    [others, &[last * bits / 8]].concat()
                }
                _ => vec![self.bytes()],
            };
            return Ok(RawArray::in_file(file, self.offset, &shape, 1));
        }
        let strides =
            Vec::from_iter(self.strides.iter().map(|stride| (stride * (bits / 8)) as isize));
        let mut array = RawArray::in_file(file, self.offset, &self.shape, bits / 8)
            .with_byte_strides(&strides)?;
        if let Some((stored, loaded)) = self.element_type().zip(self.loaded_as) {
            array = array.converted(stored, loaded)?;
        }
        Ok(array)
    }

    fn extent(&self, axis: usize) -> Result<usize> {
        if self.dtype.bitsize() < 8 {
            return Err(
                self.refusal(format_args!("has elements smaller than a byte; load all of it"))
            );
        }
        let missing = || self.refusal(format_args!("has no axis {axis}; they count from 0"));
        self.shape.get(axis).copied().ok_or_else(missing)
    }

    fn refusal(&self, problem: fmt::Arguments<'_>) -> Error {
        Error::invalid("tensor", format!("{self:?} {problem}"))
    }
}

impl fmt::Debug for StoredTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({} of shape {:?})", quoted(&self.name), self.dtype, self.shape)
    }
}
