//! Cuts a box from a volume on the host, and puts it at an offset in a volume on the device.

use gpuferry::{Device, Layout};

fn main() -> gpuferry::Result<()> {
    let gpu = Device::auto()?;
    let stream = gpu.stream()?;
    let voxels: Vec<f32> = (0..64 * 256 * 256).map(|i| i as f32).collect();
    let cut = Layout::contiguous([64, 256, 256])?.crop([8..40, 100..200, 50..250])?;

    // With a border of zeros, one voxel thick.
    let mut framed = gpu.pitched_zeros([34, 102, 202])?;
    let report = stream.copy(cut.over(&voxels), framed.crop_mut([1..33, 1..101, 1..201])?)?;
    println!("{} bytes took the {} route on {gpu}", report.bytes, report.route);

    let corner = stream.download(framed.crop([1..2, 1..2, 0..3])?)?;
    let first = ((8 * 256 + 100) * 256 + 50) as f32;
    assert_eq!(corner, [0.0, first, first + 1.0]);
    Ok(())
}
