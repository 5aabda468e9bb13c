//! A pipeline over tiles that a caller hands in one at a time. It serves the Python package, and may
//! change in any release.

use super::chunk::Chunk;
use super::chunk_layout::{ChunkLayout, ChunkSource, Part};
use super::operand::{Operand, Role, raw_endpoint};
use super::plan::ALIGNMENT;
use super::run::Run;
use super::tile_plan::TilePlan;
pub use super::tile_plan::{TileAxis, TileRequest};
use crate::backend::origin::Origin;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::layout::RawArray;
use crate::memory::DeviceBuffer;
use crate::order::Region;
use crate::route::RouteChoice;
use crate::stream::Priority;

/// The tiles' extents, and device memory for those in flight.
#[derive(Debug)]
pub struct TilePipeline {
    device: Device,
    plan: TilePlan,
    memory: DeviceBuffer<u8>,
}

impl TilePipeline {
    /// It makes do with fewer or smaller tiles if the device is short of memory.
    pub fn new(device: &Device, request: &TileRequest) -> Result<Self> {
        let mut plan =
            TilePlan::new(request, request.budget.unwrap_or(device.info().total_memory))?;
        loop {
            match DeviceBuffer::unwritten(&device.shared.memory, plan.depth * plan.slot_bytes) {
                Err(error @ Error::OutOfDeviceMemory { .. }) => {
                    plan = TilePlan::new(request, plan.budget() / 2).map_err(|_| error)?
                }
                memory => return Ok(Self { device: device.clone(), plan, memory: memory? }),
            }
        }
    }

    /// A tile's extent along each axis of the request, without its halo.
    pub fn extents(&self) -> &[usize] {
        &self.plan.extents
    }

    /// A tile's work has ended when the tile this many later begins.
    pub fn depth(&self) -> usize {
        self.plan.depth
    }

    /// Takes `count` tiles through the device. `load` gives a tile's inputs and outputs on the host,
    /// which `compute` gets packed, as `u8`. `deliver` is told once the outputs have arrived. All
    /// calls are in order and on this thread, and nothing is left running after an error.
    ///
    /// # Safety
    /// A tile's arrays stay valid until it is delivered or the run has ended. Meanwhile nothing else
    /// uses its outputs or writes its inputs, except that an output may be an input of the same tile.
    #[track_caller]
    pub unsafe fn run(
        self,
        count: usize,
        priority: Priority,
        load: &mut dyn FnMut(usize) -> Result<[Vec<RawArray>; 2]>,
        compute: impl FnMut(&Chunk<'_>) -> Result<()>,
        deliver: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        let _origin = Origin::caller(None).attribute();
        let mut tiles = Tiles { pipeline: &self, count, load, deliver };
        // SAFETY: the caller's promise, and the run ends with this statement.
        unsafe { Run::new(&self.device, &mut tiles, self.plan.depth, priority) }?
            .run(compute)
            .map(drop)
    }
}

struct Tiles<'a> {
    pipeline: &'a TilePipeline,
    count: usize,
    load: &'a mut dyn FnMut(usize) -> Result<[Vec<RawArray>; 2]>,
    deliver: &'a mut dyn FnMut(usize) -> Result<()>,
}

impl ChunkSource for Tiles<'_> {
    fn load(&mut self, tile: usize) -> Result<Option<ChunkLayout>> {
        if tile == self.count {
            return Ok(None);
        }
        let [inputs, outputs] = (self.load)(tile)?;
        let (slot, mut parts, mut offset, mut output_bytes) = (self.slot(tile), Vec::new(), 0, 0);
        for (role, arrays) in [(Role::Output, outputs), (Role::Input, inputs)] {
            output_bytes = offset;
            for array in &arrays {
                let operand = Operand::new::<u8>(role, &raw_endpoint(array, role)?)?;
                if operand.len > slot.bytes - offset {
                    let problem =
                        format!("tile {tile} is larger than planned; keep to the request");
                    return Err(Error::invalid("pipeline", problem));
                }
                let operand = operand.routed(&self.pipeline.device, RouteChoice::Auto);
                parts.push(Part::new(&operand, 0..operand.len, slot, offset));
                offset += operand.len.next_multiple_of(ALIGNMENT);
            }
        }
        let neighbours = [tile, self.count - tile - 1];
        Ok(Some(ChunkLayout {
            rows: tile..tile + 1,
            halo: [0; 2],
            neighbours,
            output_bytes,
            parts,
        }))
    }

    fn slot(&self, tile: usize) -> Region<'_> {
        let TilePlan { depth, slot_bytes, .. } = self.pipeline.plan;
        self.pipeline.memory.elements().region.part(tile % depth * slot_bytes, slot_bytes)
    }

    fn deliver(&mut self, tile: usize) -> Result<()> {
        (self.deliver)(tile)
    }
}
