//! Whole arrays as the source of a run's chunks.
#![forbid(unsafe_code)]

use super::chunk_layout::{ChunkLayout, ChunkSource};
use super::operand::Operand;
use super::plan::{Plan, Settings};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::memory::DeviceBuffer;
use crate::order::Region;

/// The operands, cut to a plan.
pub(super) struct Arrays {
    pub(super) operands: Vec<Operand>,
    plan: Plan,
    memory: DeviceBuffer<u8>,
}

impl Arrays {
    pub(super) fn new(
        device: &Device,
        operands: Vec<Operand>,
        settings: &Settings,
    ) -> Result<Self> {
        let plan_within = |budget| Plan::new(&operands, settings, budget);
        let mut plan = plan_within(settings.budget.unwrap_or(device.info().total_memory / 2))?;
        loop {
            match DeviceBuffer::unwritten(&device.shared.memory, plan.device_bytes()) {
                Err(error @ Error::OutOfDeviceMemory { .. }) => {
                    plan = plan_within(plan.device_bytes() / 2).map_err(|_| error)?
                }
                memory => return Ok(Self { operands, plan, memory: memory? }),
            }
        }
    }

    pub(super) fn depth(&self) -> usize {
        self.plan.depth
    }

    pub(super) fn device_bytes(&self) -> usize {
        self.memory.len()
    }
}

impl ChunkSource for Arrays {
    fn load(&mut self, chunk: usize) -> Result<Option<ChunkLayout>> {
        let layout = || self.plan.layout(chunk, &self.operands, self.slot(chunk));
        Ok((chunk < self.plan.chunks()).then(layout))
    }

    fn slot(&self, chunk: usize) -> Region<'_> {
        let Plan { depth, slot_bytes, .. } = self.plan;
        self.memory.elements().region.part(chunk % depth * slot_bytes, slot_bytes)
    }
}
