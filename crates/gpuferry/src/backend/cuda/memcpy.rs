//! The arguments of any of the driver's copies between linear memory.

use std::ffi::{c_uint, c_void};

use super::driver::call;
use super::table::{self, Copy2D, Copy3D, Driver, Handle, Side2D, Side3D};
use crate::error::{Error, Result};
use crate::layout::{Block, Pairing, RawArray};

/// The longest pitch that every driver takes.
const LONGEST_PITCH: usize = i32::MAX as usize;

/// What a call says that a pointer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryType {
    /// Host memory, pinned or not.
    Host,
    /// Device memory.
    Device,
    /// The driver is to find out.
    Unified,
}

/// The source or the destination of a [`Memcpy`].
#[derive(Clone, Copy, Debug)]
pub struct MemcpySide {
    /// What the call says of it.
    pub memory_type: MemoryType,
    /// The address from which `origin` counts.
    pub address: usize,
    /// The first byte's place in its row, that row's in its layer, and that layer's.
    pub origin: [usize; 3],
    /// The bytes from one row to the next.
    pub pitch: usize,
    /// The rows from one layer to the next.
    pub height: usize,
}

/// A copy as a program asks for it, which may be wrong in any way.
#[derive(Clone, Copy, Debug)]
pub struct Memcpy {
    /// The source and the destination.
    pub sides: [MemcpySide; 2],
    /// The width in bytes, the height and the depth.
    pub extents: [usize; 3],
    /// Whether it came from a 2D or a 3D call. Otherwise only addresses and the width count.
    pub is_pitched: bool,
}

impl MemcpySide {
    /// One that starts at its address.
    #[inline]
    pub fn new(memory_type: MemoryType, address: usize, pitch: usize, height: usize) -> Self {
        Self { memory_type, address, origin: [0; 3], pitch, height }
    }

    /// `None` for a CUDA array, or for a type that we don't know.
    #[inline]
    fn of(memory_type: c_uint, host: Handle, device: Handle, pitch: usize) -> Option<Self> {
        let (memory_type, address) = match memory_type {
            table::MEMORY_TYPE_HOST => (MemoryType::Host, host),
            table::MEMORY_TYPE_DEVICE => (MemoryType::Device, device),
            table::MEMORY_TYPE_UNIFIED => (MemoryType::Unified, device),
            _ => return None,
        };
        Some(Self::new(memory_type, address, pitch, 0))
    }

    /// Its bytes as layers of rows. The limits are those that CUDA states.
    fn as_array(&self, [width, rows, layers]: [usize; 3]) -> Result<RawArray> {
        let Self { address, origin: [x, y, z], pitch, height, .. } = *self;
        let refuse = |problem| Err(Error::InvalidLayout { problem });
        if !(width.saturating_add(x)..=LONGEST_PITCH).contains(&pitch) {
            return refuse(format!(
                "rows of {width} bytes don't go with a pitch of {pitch}; it has to hold them, and be at most {LONGEST_PITCH}"
            ));
        }
        if !(rows.saturating_add(y)..=LONGEST_PITCH).contains(&height) {
            return refuse(format!(
                "{rows} rows don't go with layers of {height}; a layer has to hold them, and have at most {LONGEST_PITCH}"
            ));
        }
        let layer = pitch * height;
        let first = z.saturating_mul(layer).saturating_add(y * pitch + x).saturating_add(address);
        RawArray::on_host(first, &[layers, rows, width], 1).with_byte_strides(&[
            layer as isize,
            pitch as isize,
            1,
        ])
    }
}

impl Memcpy {
    /// Contiguous bytes, from the first address to the second.
    #[inline]
    pub fn flat(sides: [(MemoryType, usize); 2], bytes: usize) -> Self {
        let sides = sides.map(|(memory_type, address)| MemcpySide::new(memory_type, address, 0, 0));
        Self { sides, extents: [bytes, 1, 1], is_pitched: false }
    }

    /// `None` unless both sides are linear memory.
    ///
    /// # Safety
    /// The pointer is null, or a `CUDA_MEMCPY2D` can be read there.
    #[inline]
    pub unsafe fn from_2d(description: *const c_void) -> Option<Self> {
        // SAFETY: the caller's promise.
        let Copy2D { sides, extents: [width, rows] } =
            unsafe { description.cast::<Copy2D>().as_ref() }?;
        let side = |&Side2D { origin: [x, y], memory_type, host, device, pitch, .. }| {
            let side = MemcpySide::of(memory_type, host, device, pitch)?;
            Some(MemcpySide { origin: [x, y, 0], height: y.saturating_add(*rows), ..side })
        };
        let sides = [side(&sides[0])?, side(&sides[1])?];
        Some(Self { sides, extents: [*width, *rows, 1], is_pitched: true })
    }

    /// The same for a `CUDA_MEMCPY3D`.
    ///
    /// # Safety
    /// The pointer is null, or one can be read there.
    #[inline]
    pub unsafe fn from_3d(description: *const c_void) -> Option<Self> {
        // SAFETY: the caller's promise.
        let Copy3D { sides, extents } = unsafe { description.cast::<Copy3D>().as_ref() }?;
        let side = |given: &Side3D| {
            let side = MemcpySide::of(given.memory_type, given.host, given.device, given.pitch)?;
            let is_plain = given.level_of_detail == 0 && given.reserved == 0;
            // One layer needs no height.
            let [_, y, z] = given.origin;
            let has_height = given.height != 0 || extents[2] != 1 || z != 0;
            let height = if has_height { given.height } else { y.saturating_add(extents[1]) };
            is_plain.then_some(MemcpySide { origin: given.origin, height, ..side })
        };
        let sides = [side(&sides[0])?, side(&sides[1])?];
        Some(Self { sides, extents: *extents, is_pitched: true })
    }

    /// How much it moves.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.extents.into_iter().fold(1, usize::saturating_mul)
    }

    /// Checks its numbers, but not its memory. `None` if it is empty.
    pub(crate) fn block(&self) -> Result<Option<Block>> {
        let [source, destination] = self.sides.map(|side| match self.is_pitched {
            true => side.as_array(self.extents),
            false => Ok(RawArray::on_host(side.address, &self.extents[..1], 1)),
        });
        let pairing = Pairing::new(&source?, &destination?)?;
        Ok(pairing.and_then(|pairing| pairing.as_block().copied()))
    }

    /// # Safety
    /// As for `cuMemcpy3DAsync`.
    pub(super) unsafe fn queue(&self, driver: &Driver, stream: Handle) -> Result<()> {
        let [source, destination] = self.sides.map(|side| side.address);
        let sides = self.sides.map(|MemcpySide { address, origin, pitch, height, .. }| Side3D {
            memory_type: table::MEMORY_TYPE_UNIFIED,
            device: address,
            origin,
            pitch,
            height,
            ..Side3D::default()
        });
        // SAFETY: the caller's promise. The driver reads a description before it returns.
        unsafe {
            if self.is_pitched {
                call!(driver, cuMemcpy3DAsync_v2(&Copy3D { sides, extents: self.extents }, stream))
            } else {
                call!(driver, cuMemcpyAsync(destination, source, self.extents[0], stream))
            }
        }
    }
}
