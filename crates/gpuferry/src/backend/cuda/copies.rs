//! The driver's 1D, 2D and 3D copies. The caller makes the context current.

use super::driver::call;
use super::table::{self, Copy2D, Copy3D, Driver, Handle, Side2D, Side3D};
use crate::backend::Direction;
use crate::error::Result;
use crate::layout::{Block, Side};

/// # Safety
/// As for [`Backend::copy`](crate::backend::Backend::copy).
pub(super) unsafe fn queue(
    driver: &Driver,
    direction: Direction,
    block: &Block,
    stream: Handle,
) -> Result<()> {
    let ([source, destination], bytes) = (block.addresses, block.run);
    let side_2d = |side: Side| {
        let (pitch, address) = (block.axes[0].distance(side), block.address(side));
        if direction.host_side() == Some(side) {
            Side2D {
                memory_type: table::MEMORY_TYPE_HOST,
                host: address,
                pitch,
                ..Side2D::default()
            }
        } else {
            let memory_type = table::MEMORY_TYPE_DEVICE;
            Side2D { memory_type, device: address, pitch, ..Side2D::default() }
        }
    };
    let side_3d = |side: Side| {
        let Side2D { memory_type, host, device, pitch, .. } = side_2d(side);
        let height = block.axes[1].distance(side) / pitch;
        Side3D { memory_type, host, device, pitch, height, ..Side3D::default() }
    };
    const SIDES: [Side; 2] = [Side::Source, Side::Destination];
    // SAFETY: the caller's promise. The driver reads a description before it returns.
    unsafe {
        match (&block.axes[..], direction) {
            ([], Direction::Upload) => {
                call!(driver, cuMemcpyHtoDAsync_v2(destination, source, bytes, stream))
            }
            ([], Direction::Download) => {
                call!(driver, cuMemcpyDtoHAsync_v2(destination, source, bytes, stream))
            }
            ([], Direction::OnDevice) => {
                call!(driver, cuMemcpyDtoDAsync_v2(destination, source, bytes, stream))
            }
            ([rows], _) => {
                let copy = Copy2D { sides: SIDES.map(side_2d), extents: [bytes, rows.extent] };
                call!(driver, cuMemcpy2DAsync_v2(&copy, stream))
            }
            ([rows, layers, ..], _) => {
                let extents = [bytes, rows.extent, layers.extent];
                call!(
                    driver,
                    cuMemcpy3DAsync_v2(&Copy3D { sides: SIDES.map(side_3d), extents }, stream)
                )
            }
        }
    }
}
