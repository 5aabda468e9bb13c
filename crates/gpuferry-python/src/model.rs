//! A model's files, whose tensors become views that any upload takes.

use std::path::{Path, PathBuf};

use numpy::{PyArrayDescr, PyArrayDescrMethods};
use pyo3::prelude::*;

use crate::error::{Result, bad_argument};
use crate::structure;
use crate::view::View;

#[pyclass(frozen, module = "gpuferry._native")]
pub(crate) struct ModelFiles(gpuferry::ModelFiles);

#[pymethods]
impl ModelFiles {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> Result<Self> {
        Ok(Self(py.detach(|| gpuferry::ModelFiles::open(path))?))
    }

    /// In the order in which they lie in the files.
    fn names(&self) -> Vec<&str> {
        self.0.tensors().iter().map(|tensor| tensor.name()).collect()
    }

    /// A tensor's type, by the format's name, and its shape.
    fn describe(&self, name: &str) -> Result<(String, &[usize])> {
        let tensor = self.0.tensor(name)?;
        Ok((tensor.dtype(), tensor.shape()))
    }

    /// None for a plain model, and otherwise a list of the root alone.
    fn structure<'py>(&self, py: Python<'py>) -> Result<Option<[Bound<'py, PyAny>; 1]>> {
        let root = self.0.structure()?.map(|root| structure::to_python(py, &root));
        Ok(root.transpose()?.map(|root| [root]))
    }

    #[getter]
    fn path(&self) -> &Path {
        self.0.path()
    }

    /// `cuts` are for the first axes: each a start, an end and a step, or no step for the one index.
    fn view(
        &self,
        name: &str,
        dtype: Bound<'_, PyArrayDescr>,
        cuts: Vec<(usize, usize, Option<usize>)>,
    ) -> Result<View> {
        let mut tensor = self.0.tensor(name)?.clone();
        for (axis, (start, end, step)) in cuts.into_iter().enumerate().rev() {
            tensor = match step {
                Some(step) => tensor.slice(axis, start..end)?.step(axis, step)?,
                None => tensor.select(axis, start)?,
            };
        }
        let (elements, _owner) = (tensor.array()?, dtype.py().None());
        if elements.element_bytes() != dtype.itemsize() {
            return Err(bad_argument(format!("{tensor:?} doesn't hold {dtype}")));
        }
        Ok(View { elements, dtype: dtype.unbind(), writable: false, _owner })
    }
}
