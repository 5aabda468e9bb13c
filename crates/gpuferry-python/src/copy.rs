//! Copies between arrays that exist.

use gpuferry::{Destination, DeviceBuffer, Source};
use pyo3::prelude::*;

use crate::error::{Result, bad_argument};
use crate::pairing::{Pairing, Placed};
use crate::stream::Stream;
use crate::view::{Memory, Side, host_bytes, host_bytes_mut};

/// Copies after the stream's earlier work, and returns True when the bytes have arrived. With
/// `if_idle`, it returns False instead of waiting for a busy stream.
#[pyfunction]
#[pyo3(signature = (stream, source, destination, if_idle = false))]
pub(crate) fn copy(
    stream: &Stream,
    source: &Bound<'_, PyAny>,
    destination: &Bound<'_, PyAny>,
    if_idle: bool,
) -> Result<bool> {
    if !if_idle {
        stream.catch_up(source.py())?;
    } else if !stream.is_idle()? {
        return Ok(false);
    }
    let sides = [&Side::of(source)?, &Side::of(destination)?];
    // SAFETY: both arrays are referenced for the call, and the package checks that one may be written.
    unsafe { copy_in_parts(source.py(), stream.inner()?, sides) }.map(|()| true)
}

/// # Safety
/// Both sides are valid during the call, and the second is writable.
pub(crate) unsafe fn copy_in_parts(
    py: Python<'_>,
    stream: &gpuferry::Stream,
    [source, destination]: [&Side; 2],
) -> Result<()> {
    let device = stream.device();
    Pairing::new(&source.elements, &destination.elements)?.for_each_part(&mut |from, to| {
        // SAFETY: the caller's promise, and each copy has ended when it returns.
        unsafe {
            let host = || from.1.over(host_bytes(from.0, from.1.required_bytes()));
            let host_mut = || to.1.over(host_bytes_mut(to.0, to.1.required_bytes()));
            match (&source.memory, &destination.memory) {
                (Memory::Host, _) => run(py, stream, host(), to.1.over(&mut wrap(device, to)?)),
                (_, Memory::Host) => run(py, stream, from.1.over(&wrap(device, from)?), host_mut()),
                _ => {
                    let (read, mut written) = (wrap(device, from)?, wrap(device, to)?);
                    run(py, stream, from.1.over(&read), to.1.over(&mut written))
                }
            }
        }
    })
}

fn run<'a>(
    py: Python<'_>,
    stream: &gpuferry::Stream,
    source: impl Source<'a, u8> + Send,
    destination: impl Destination<'a, u8> + Send,
) -> Result<()> {
    py.detach(|| stream.copy(source, destination))?;
    Ok(py.check_signals()?)
}

/// Queues a copy within the device. A `DeviceArray` outlasts it as a source. The caller sees to it
/// that any other array does, or is reused only by later work on this stream.
#[pyfunction]
pub(crate) fn queue_copy(
    py: Python<'_>,
    stream: &Stream,
    source: &Bound<'_, PyAny>,
    destination: &Bound<'_, PyAny>,
) -> Result<()> {
    let (stream, source, destination) =
        (stream.inner()?, Side::of(source)?, Side::of(destination)?);
    let (Memory::Device(ours), Memory::Device(_)) = (&source.memory, &destination.memory) else {
        return Err(bad_argument("queue_copy takes device memory only".into()));
    };
    let device = stream.device();
    Pairing::new(&source.elements, &destination.elements)?.for_each_part(&mut |from, to| {
        // SAFETY: the caller's promise.
        let wrapped = |part| unsafe { wrap(device, part) };
        let whole = match ours {
            Some(storage) => storage.buffer.get()?,
            None => &wrapped(from)?,
        };
        let (read, mut written) =
            (whole.slice(from.0 - whole.device_ptr() as usize..)?, wrapped(to)?);
        py.detach(|| stream.queue_copy(from.1.over(read), to.1.over(&mut written)))?;
        Ok(())
    })
}

/// # Safety
/// As for [`gpuferry::Device::foreign_buffer`], with no owner.
unsafe fn wrap(device: &gpuferry::Device, (start, layout): Placed) -> Result<DeviceBuffer<u8>> {
    // SAFETY: the caller's promise.
    let wrapped = unsafe { device.foreign_buffer(start as u64, layout.required_bytes(), ()) };
    Ok(wrapped.map_err(gpuferry::Error::from)?)
}
