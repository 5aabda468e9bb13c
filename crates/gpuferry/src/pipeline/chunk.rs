//! What a pipeline's closure gets.
#![forbid(unsafe_code)]

use std::any::{TypeId, type_name};
use std::cell::Cell;
use std::fmt;

use bytemuck::Pod;
use tinyvec::TinyVec;

use super::chunk_layout::ChunkLayout;
use super::operand::{Operand, Role};
use crate::error::{Error, Result};
use crate::kernel::{AddKernel, Addable, CopyKernel};
use crate::memory::{DeviceView, DeviceViewMut, Elements};
use crate::order::Region;
use crate::stream::Stream;

/// Some rows of each of a [`Pipeline`](crate::Pipeline)'s operands, in device memory. They
/// are packed in row-major order, whatever their layout on the host.
///
/// Inputs, outputs and in-place operands are each numbered from 0, in the order in which they were
/// added. Ask for one with the element type that it was added with.
///
/// Another library can do the work: give it each view's `device_ptr()` and `stream().as_raw()`.
/// Whatever it queues there during the call comes after the upload and before the download.
pub struct Chunk<'a> {
    index: usize,
    stream: &'a Stream,
    slot: Region<'a>,
    layout: &'a ChunkLayout,
    /// Which operands have been handed out as exclusive views.
    taken: Vec<Cell<bool>>,
    /// Among the operands, those of each role.
    positions: [TinyVec<[usize; 4]>; 3],
}

impl<'a> Chunk<'a> {
    pub(super) fn new(
        index: usize,
        stream: &'a Stream,
        slot: Region<'a>,
        layout: &'a ChunkLayout,
    ) -> Self {
        let mut positions: [TinyVec<[usize; 4]>; 3] = Default::default();
        for (position, part) in layout.parts.iter().enumerate() {
            positions[part.role() as usize].push(position);
        }
        let taken = vec![Cell::new(false); layout.parts.len()];
        Self { index, stream, slot, layout, taken, positions }
    }

    /// This chunk's number, from 0.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The number of rows before this chunk.
    pub fn row_offset(&self) -> usize {
        self.layout.rows.start
    }

    /// The number of rows in this chunk, without its halo. A view's `len` counts its elements.
    pub fn rows(&self) -> usize {
        self.layout.rows.len()
    }

    /// The rows that each input has before this chunk's own. See [`Pipeline::halo`](crate::Pipeline::halo).
    pub fn halo_before(&self) -> usize {
        self.layout.halo[0]
    }

    /// The rows that each input has after this chunk's own.
    pub fn halo_after(&self) -> usize {
        self.layout.halo[1]
    }

    /// The stream for this chunk's work. It is the same for every chunk of a run on one device.
    pub fn stream(&self) -> &Stream {
        self.stream
    }

    /// This chunk of an input, from the first row of its halo to the last.
    pub fn input<T: Pod>(&self, index: usize) -> Result<DeviceView<'_, T>> {
        self.elements(Role::Input, index).map(DeviceView)
    }

    /// This chunk of an output. Each can be had once for a chunk.
    pub fn output<T: Pod>(&self, index: usize) -> Result<DeviceViewMut<'_, T>> {
        self.elements(Role::Output, index).map(DeviceViewMut)
    }

    /// This chunk of an in-place operand. Each can be had once for a chunk.
    pub fn in_place<T: Pod>(&self, index: usize) -> Result<DeviceViewMut<'_, T>> {
        self.elements(Role::InPlace, index).map(DeviceViewMut)
    }

    fn elements<T: Pod>(&self, role: Role, index: usize) -> Result<Elements<'_, T>> {
        let position = self.position(role, index)?;
        let (Operand { element, len, .. }, name) =
            (&self.layout.parts[position].operand, role.name());
        if element.id != TypeId::of::<T>() {
            let problem = format!(
                "{name} {index} holds {0}, not {1}; ask for {0} and cast the view",
                element.name,
                type_name::<T>()
            );
            return Err(Error::invalid("chunk", problem));
        }
        Ok(Elements::new(self.take(position)?, *len))
    }

    fn bytes(&self, role: Role, index: usize) -> Result<Elements<'_, u8>> {
        let region = self.take(self.position(role, index)?)?;
        Ok(Elements::new(region, region.bytes))
    }

    fn position(&self, role: Role, index: usize) -> Result<usize> {
        let positions = &self.positions[role as usize];
        positions.get(index).copied().ok_or_else(|| {
            Error::invalid(
                "chunk",
                format!(
                    "there is no {} {index}, as the pipeline has {}; each kind of operand counts from 0",
                    role.name(),
                    positions.len()
                ),
            )
        })
    }

    /// The built-in kernels pair elements by their index, which a halo would shift.
    fn check_no_halo(&self) -> Result<()> {
        let [before, after] = self.layout.halo;
        if before + after == 0 {
            return Ok(());
        }
        let problem = format!(
            "its inputs have {before} rows of halo before and {after} after, which this kernel doesn't take; slice them off and use launch_on"
        );
        Err(Error::invalid("chunk", problem))
    }

    fn take(&self, position: usize) -> Result<Region<'_>> {
        let role = self.layout.parts[position].role();
        if role != Role::Input && self.taken[position].replace(true) {
            return Err(Error::invalid(
                "chunk",
                format!(
                    "this {} was taken already; keep the first view and reborrow it",
                    role.name()
                ),
            ));
        }
        Ok(self.layout.parts[position].region(self.slot))
    }
}

impl fmt::Debug for Chunk<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chunk")
            .field("index", &self.index)
            .field("rows", &self.layout.rows)
            .finish_non_exhaustive()
    }
}

impl<T: Addable> AddKernel<T> {
    /// Adds a chunk's inputs 0 and 1 into its output 0.
    #[track_caller]
    pub fn launch(&self, chunk: &Chunk<'_>) -> Result<()> {
        chunk.check_no_halo()?;
        self.launch_on(chunk.stream(), chunk.input(0)?, chunk.input(1)?, chunk.output(0)?)
    }
}

impl CopyKernel {
    /// Copies the bytes of a chunk's input 0 to its output 0.
    #[track_caller]
    pub fn launch(&self, chunk: &Chunk<'_>) -> Result<()> {
        chunk.check_no_halo()?;
        self.launch_on(
            chunk.stream(),
            DeviceView(chunk.bytes(Role::Input, 0)?),
            DeviceViewMut(chunk.bytes(Role::Output, 0)?),
        )
    }
}
