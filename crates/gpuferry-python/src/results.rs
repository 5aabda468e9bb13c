//! New NumPy arrays for the small results of a download, which may be thousands.

use std::ffi::c_int;
use std::ptr::null_mut;

use numpy::npyffi::{NPY_ARRAY_WRITEABLE, NpyTypes, get_type_object};
use numpy::{PY_ARRAY_API, PyArrayDescr, PyArrayDescrMethods};
use pyo3::prelude::*;

use crate::error::Result;
use crate::operand::{Operand, data_of, elements_of, native_dtype_of};

/// It bounds the memory that one surviving array keeps.
const BLOCK_BYTES: usize = 8 << 20;
const ALIGNMENT: usize = 64;

/// An unwritten array for each source's elements, or None if they take `limit` bytes or more. If there
/// are more than `most_apart` arrays, they share blocks, which spares a page fault for each.
/// `new_block` gives a writable, contiguous array of so many bytes.
#[pyfunction]
pub(crate) fn small_results<'py>(
    sources: Vec<Operand<'py>>,
    limit: usize,
    most_apart: usize,
    new_block: &Bound<'py, PyAny>,
) -> Result<Vec<Option<Operand<'py>>>> {
    let room_for = |source| {
        let bytes = elements_of(source)?.bytes();
        Ok((bytes < limit).then(|| bytes.next_multiple_of(ALIGNMENT)))
    };
    let rooms = sources.iter().map(room_for).collect::<Result<Vec<_>>>()?;
    let are_shared = rooms.iter().flatten().count() > most_apart;
    let mut unplaced: usize = rooms.iter().flatten().sum();
    let (mut results, mut block, mut free) = (Vec::with_capacity(sources.len()), None, 0..0);
    for (source, room) in sources.iter().zip(rooms) {
        let Some(room) = room else {
            results.push(None);
            continue;
        };
        if are_shared && free.len() < room {
            let bytes = unplaced.min(BLOCK_BYTES).max(room);
            let new = new_block.call1((bytes + ALIGNMENT,))?;
            let start = data_of(new.cast().map_err(PyErr::from)?).next_multiple_of(ALIGNMENT);
            (block, free) = (Some(new), start..start + bytes);
        }
        let place = block.as_ref().map(|block| (block, free.start));
        // SAFETY: the package made the block, so it has room for the source's elements at that address.
        let array =
            unsafe { new_array(elements_of(source)?.shape(), native_dtype_of(source)?, place) };
        results.push(Some(array?));
        (free.start, unplaced) = (free.start + room, unplaced - room);
    }
    Ok(results)
}

/// A writable array in row-major order, in memory of its own or at an address within another array.
///
/// # Safety
/// That other array has room for it there.
unsafe fn new_array<'py>(
    shape: &[usize],
    dtype: Bound<'py, PyArrayDescr>,
    place: Option<(&Operand<'py>, usize)>,
) -> PyResult<Operand<'py>> {
    let (py, rank) = (dtype.py(), shape.len().try_into().unwrap_or(c_int::MAX));
    let (data, flags) = place.map_or((null_mut(), 0), |(_, address)| {
        (std::ptr::with_exposed_provenance_mut(address), NPY_ARRAY_WRITEABLE)
    });
    // SAFETY: the caller's promise. NumPy only reads the extents, which have the size of its own, and
    // checks them. It takes over the references to the type and the base, after a failure too.
    unsafe {
        let (kind, extents) =
            (get_type_object(py, NpyTypes::PyArray_Type), shape.as_ptr().cast_mut());
        let (dtype, extents) = (dtype.into_dtype_ptr(), extents.cast());
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            kind,
            dtype,
            rank,
            extents,
            null_mut(),
            data,
            flags,
            null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        let set_base = |base: &Operand<'py>| {
            PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), base.clone().into_ptr())
        };
        if place.is_some_and(|(base, _)| set_base(base) < 0) {
            return Err(PyErr::fetch(py));
        }
        Ok(array)
    }
}
