//! Takes files of any size through memory of a fixed size. While one window of rows is on the
//! device, the next is being read and the last is being written.

use std::ops::Range;
use std::sync::mpsc::channel;

use anyhow::{Context, Result};
use gpuferry::{Device, PinnedBuffer};

use crate::measure::filled;
use crate::npy::Input;
use crate::output::Output;

/// One for each of reading, computing and writing.
const WINDOWS: usize = 3;
/// For all operands together.
const WINDOW_BYTES: usize = 96 << 20;

/// How the files are cut.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    pub rows: usize,
    /// The elements in a row, at least one.
    pub row_len: usize,
    /// A window holds a multiple of this many rows, unless it is the last.
    pub granule: usize,
    /// The rows to read on each side of a window, at most `rows`.
    pub halo: usize,
    pub output_size: usize,
}

/// The rows in a window's buffers.
#[derive(Clone, Debug, Default)]
pub struct Rows {
    /// In the whole array, halos included.
    pub held: Range<usize>,
    /// The ones to compute, counted from the first that is held.
    pub own: Range<usize>,
}

struct Window {
    rows: Rows,
    inputs: Vec<Buffer>,
    output: Buffer,
}

struct Buffer {
    memory: Memory,
    row_bytes: usize,
}

enum Memory {
    Pinned(PinnedBuffer<u8>),
    /// Of words, so that it is aligned for any element.
    Ordinary(Vec<u64>),
}

impl Buffer {
    fn new(device: &Device, rows: usize, row_bytes: usize) -> Result<Self> {
        let bytes = rows * row_bytes;
        let memory = device
            .pinned_zeros(bytes)
            .map(Memory::Pinned)
            .or_else(|_| filled(bytes.div_ceil(8), 0).map(Memory::Ordinary)).ok().with_context(|| {
            format!("can't allocate {bytes} bytes for a part of the files; raise the process's memory limit, or take less at a time with --region")
        })?;
        Ok(Self { memory, row_bytes })
    }

    fn front(&mut self, rows: usize) -> &mut [u8] {
        let bytes = match &mut self.memory {
            Memory::Pinned(bytes) => &mut bytes[..],
            Memory::Ordinary(words) => bytemuck::cast_slice_mut(words),
        };
        &mut bytes[..rows * self.row_bytes]
    }
}

/// Calls `compute` for each window in order, with its rows, its inputs and its output.
pub fn stream(
    device: &Device,
    inputs: &[Input],
    output: &mut Output,
    cut: Cut,
    mut compute: impl FnMut(&Rows, &[&[u8]], &mut [u8]) -> Result<()>,
) -> Result<()> {
    let input_row_bytes = inputs.iter().map(|input| cut.row_len * input.header.dtype.size);
    let row_bytes = input_row_bytes.clone().sum::<usize>() + cut.row_len * cut.output_size;
    let window_rows = (((WINDOW_BYTES / row_bytes).max(cut.halo) / cut.granule).max(1)
        * cut.granule)
        .min(cut.rows)
        .max(1);
    let held_rows = window_rows.saturating_add(2 * cut.halo).min(cut.rows);

    let ((give_empty, empty), (give_read, read), (give_computed, computed)) =
        (channel(), channel(), channel());
    for _ in 0..WINDOWS.min(cut.rows.div_ceil(window_rows)) {
        let buffer = |row_bytes| Buffer::new(device, held_rows, row_bytes);
        let inputs = input_row_bytes.clone().map(buffer).collect::<Result<_>>()?;
        let _ = give_empty.send(Window {
            rows: Rows::default(),
            inputs,
            output: buffer(cut.row_len * cut.output_size)?,
        });
    }

    // A stage that fails hangs up, which ends the other two.
    let reading = move || -> Result<()> {
        for (first, mut window) in (0..cut.rows).step_by(window_rows).zip(empty) {
            let end = (first + window_rows).min(cut.rows);
            let held = first.saturating_sub(cut.halo)..(end + cut.halo).min(cut.rows);
            for (input, buffer) in inputs.iter().zip(&mut window.inputs) {
                let read = || input.read(held.start * cut.row_len, buffer.front(held.len()));
                device.trace_call("reading", read)?;
            }
            window.rows = Rows { own: first - held.start..end - held.start, held };
            let _ = give_read.send(window);
        }
        Ok(())
    };
    let writing = move || -> Result<()> {
        computed.into_iter().try_for_each(|mut window: Window| {
            let (own, row_bytes) = (&window.rows.own, window.output.row_bytes);
            let elements = &window.output.front(own.end)[own.start * row_bytes..];
            device.trace_call("writing", || output.append(elements))?;
            let _ = give_empty.send(window);
            Ok(())
        })
    };
    std::thread::scope(move |scope| {
        let reader = std::thread::Builder::new()
            .name("reader".into())
            .spawn_scoped(scope, reading)
            .context("can't start a thread to read")?;
        let writer = std::thread::Builder::new()
            .name("writer".into())
            .spawn_scoped(scope, writing)
            .context("can't start a thread to write")?;
        let computing = read.into_iter().try_for_each(move |mut window: Window| {
            let rows = window.rows.held.len();
            let inputs: Vec<_> =
                window.inputs.iter_mut().map(|buffer| &*buffer.front(rows)).collect();
            compute(&window.rows, &inputs, window.output.front(rows))?;
            let _ = give_computed.send(window);
            Ok(())
        });
        let [reading, writing] = [reader, writer]
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        reading.and(computing).and(writing)
    })
}
