//! Copies into new `DeviceArray`s.

use gpuferry::Gather;
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArrayMethods};
use pyo3::prelude::*;

use crate::array::{DeviceArray, Storage};
use crate::copy::copy_in_parts;
use crate::error::Result;
use crate::pairing::{Elements, Pairing};
use crate::stream::Stream;
use crate::view::{HostArray, Memory, Side, host_bytes, host_elements};

/// A shorter array gains nothing from the workers unless it travels with others.
const LEAST_ALONE: usize = 2 << 20;
const FEWEST_GATHERED: usize = 4;
/// It bounds the memory that one surviving array keeps.
const LARGEST_GROUP: usize = 64 << 20;
/// Each array of a group is aligned as an allocation of its own would be.
static PADDING: [u8; 256] = [0; 256];

/// Uploads NumPy arrays, without waiting for the stream. Many small ones share their allocations.
#[pyfunction]
pub(crate) fn upload<'py>(
    py: Python<'py>,
    stream: &Stream,
    arrays: Vec<HostArray<'py>>,
) -> Result<Vec<DeviceArray>> {
    let is_small = |array: &HostArray<'_>| array.len() * array.dtype().itemsize() < LEAST_ALONE;
    let gathers = arrays.iter().filter(|array| is_small(array)).nth(FEWEST_GATHERED - 1).is_some();
    let mut results = Vec::from_iter(arrays.iter().map(|_| None));
    let mut group = Group::default();
    for (position, array) in arrays.into_iter().enumerate() {
        let dtype = native_dtype(&array)?;
        if gathers && is_small(&array) {
            group.add(position, array, dtype)?;
        } else {
            results[position] = Some(upload_one(stream, &array, dtype)?);
        }
        if group.bytes >= LARGEST_GROUP {
            std::mem::take(&mut group).upload(py, stream, &mut results)?;
        }
    }
    group.upload(py, stream, &mut results)?;
    Ok(results.into_iter().flatten().collect())
}

/// It refuses any type but booleans and numbers.
fn native_dtype<'py>(array: &HostArray<'py>) -> Result<Bound<'py, PyArrayDescr>> {
    let dtype = array.dtype();
    if b"biufc".contains(&dtype.kind()) && dtype.is_native_byteorder() != Some(false) {
        return Ok(dtype);
    }
    let native = array.py().import("gpuferry._dtypes")?.call_method1("native", (dtype,))?;
    Ok(native.cast_into().map_err(PyErr::from)?)
}

fn upload_one(
    stream: &Stream,
    array: &HostArray<'_>,
    dtype: Bound<'_, PyArrayDescr>,
) -> Result<DeviceArray> {
    let (py, inner, elements) = (array.py(), stream.inner()?, host_elements(array));
    let pairing = Pairing::with_packed(&elements)?;
    if elements.bytes() == 0 {
        let storage = Storage::new(stream.device.get(), inner.upload::<u8>(&[])?);
        return Ok(DeviceArray::new(&stream.device, storage, 0, &elements, dtype));
    }
    if !pairing.is_one_part() {
        let idle = inner.device().stream()?;
        // SAFETY: the array is referenced for the call.
        return unsafe { copy_of(stream, &idle, &Side { elements, memory: Memory::Host }, dtype) };
    }
    let (start, layout) = pairing.side(0)?;
    // SAFETY: as above.
    let source = layout.over(unsafe { host_bytes(start, layout.required_bytes()) });
    let storage = Storage::new(stream.device.get(), py.detach(|| inner.upload(source))?);
    py.check_signals()?;
    Ok(DeviceArray::new(&stream.device, storage, 0, &elements, dtype))
}

/// A copy of a `DeviceArray` or a `View` in native byte order, after the stream's earlier work.
#[pyfunction]
pub(crate) fn duplicate(stream: &Stream, array: &Bound<'_, PyAny>) -> Result<DeviceArray> {
    let dtype = array.getattr("dtype")?.cast_into().map_err(PyErr::from)?;
    stream.catch_up(array.py())?;
    // SAFETY: the array is referenced for the call.
    unsafe { copy_of(stream, stream.inner()?, &Side::of(array)?, dtype) }
}

/// Copies on `carrier`, for the device of `stream`.
///
/// # Safety
/// The source is valid during the call.
unsafe fn copy_of(
    stream: &Stream,
    carrier: &gpuferry::Stream,
    source: &Side,
    dtype: Bound<'_, PyArrayDescr>,
) -> Result<DeviceArray> {
    let (py, bytes) = (dtype.py(), source.elements.bytes());
    // SAFETY: the copy below writes all of it, or it is dropped.
    let buffer = py.detach(|| unsafe { carrier.device().unwritten::<u8>(bytes) })?;
    let elements = source.elements.packed_at(buffer.device_ptr() as usize);
    // SAFETY: the caller's promise, and the new buffer is ours alone.
    unsafe {
        copy_in_parts(py, carrier, [source, &Side { elements, memory: Memory::Device(None) }])
    }?;
    let storage = Storage::new(stream.device.get(), buffer);
    Ok(DeviceArray::new(&stream.device, storage, 0, &source.elements, dtype))
}

/// Contiguous arrays that cross the link together.
#[derive(Default)]
struct Group<'py> {
    members: Vec<Member<'py>>,
    bytes: usize,
}

struct Member<'py> {
    position: usize,
    offset: usize,
    elements: Elements,
    dtype: Bound<'py, PyArrayDescr>,
    _array: HostArray<'py>,
}

impl<'py> Group<'py> {
    fn add(
        &mut self,
        position: usize,
        mut array: HostArray<'py>,
        dtype: Bound<'py, PyArrayDescr>,
    ) -> Result<()> {
        if !array.is_c_contiguous() || !array.dtype().is(&dtype) {
            let pack = array.py().import("numpy")?.getattr("asarray")?;
            array = pack.call1((array, &dtype, "C"))?.cast_into().map_err(PyErr::from)?;
        }
        let (elements, offset) = (host_elements(&array), self.bytes);
        self.bytes += elements.bytes().next_multiple_of(PADDING.len());
        self.members.push(Member { position, offset, elements, dtype, _array: array });
        Ok(())
    }

    fn upload(
        self,
        py: Python<'_>,
        stream: &Stream,
        results: &mut [Option<DeviceArray>],
    ) -> Result<()> {
        if self.members.is_empty() {
            return Ok(());
        }
        let pieces = self.members.iter().flat_map(|Member { elements, .. }| {
            let padding = elements.bytes().wrapping_neg() % PADDING.len();
            // SAFETY: the member holds its array, which is contiguous, until after the upload.
            [unsafe { host_bytes(elements.address, elements.bytes()) }, &PADDING[..padding]]
        });
        let (source, inner) = (Gather::new(pieces), stream.inner()?);
        let storage = Storage::new(stream.device.get(), py.detach(|| inner.upload(source))?);
        for Member { position, offset, elements, dtype, .. } in self.members {
            let array = DeviceArray::new(&stream.device, storage.clone(), offset, &elements, dtype);
            results[position] = Some(array);
        }
        Ok(py.check_signals()?)
    }
}
