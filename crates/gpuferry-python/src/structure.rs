//! A checkpoint's structure as the package gives and takes it. A plain value stands for itself, and
//! any other is a list that begins with its kind: `["list", items]`, `["map", keys and values in
//! turn]`, `["tensor", name]` or `["typed", name, value]`.

use gpuferry::Structure;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyList, PyString};

/// The package has limited its depth.
pub(crate) fn from_python(node: &Bound<'_, PyAny>) -> PyResult<Structure> {
    if node.is_none() {
        return Ok(Structure::Null);
    } else if node.is_exact_instance_of::<PyBool>() {
        return node.extract().map(Structure::Bool);
    } else if node.is_exact_instance_of::<PyInt>() {
        return node.extract().map(Structure::Integer);
    } else if node.is_exact_instance_of::<PyFloat>() {
        return node.extract().map(Structure::Float);
    } else if node.is_exact_instance_of::<PyString>() {
        return node.extract().map(Structure::Text);
    }
    let (kind, first) = (node.get_item(0)?.extract::<String>()?, node.get_item(1)?);
    let items = || first.try_iter()?.map(|item| from_python(&item?)).collect::<PyResult<Vec<_>>>();
    Ok(match kind.as_str() {
        "list" => Structure::List(items()?),
        "map" => {
            let mut items = items()?.into_iter();
            Structure::Map(std::iter::from_fn(|| items.next().zip(items.next())).collect())
        }
        "tensor" => Structure::Tensor(first.extract()?),
        _ => Structure::Typed(first.extract()?, from_python(&node.get_item(2)?)?.into()),
    })
}

pub(crate) fn to_python<'py>(py: Python<'py>, node: &Structure) -> PyResult<Bound<'py, PyAny>> {
    let all = |items: &mut dyn Iterator<Item = &Structure>| {
        items.map(|item| to_python(py, item)).collect::<PyResult<Vec<_>>>()
    };
    let parts = match node {
        Structure::Null => return py.None().into_bound_py_any(py),
        Structure::Bool(value) => return value.into_bound_py_any(py),
        Structure::Integer(value) => return value.into_bound_py_any(py),
        Structure::Float(value) => return value.into_bound_py_any(py),
        Structure::Text(text) => return text.into_bound_py_any(py),
        Structure::List(items) => ("list", all(&mut items.iter())?).into_pyobject(py),
        Structure::Map(items) => {
            let in_turn = all(&mut items.iter().flat_map(|(key, value)| [key, value]))?;
            ("map", in_turn).into_pyobject(py)
        }
        Structure::Tensor(name) => ("tensor", name).into_pyobject(py),
        Structure::Typed(name, value) => ("typed", name, to_python(py, value)?).into_pyobject(py),
        _ => unreachable!("the extension is built with the library"),
    };
    Ok(PyList::new(py, parts?)?.into_any())
}
