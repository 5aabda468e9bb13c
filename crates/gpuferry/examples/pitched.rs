//! The textbook 2D copy: 64 rows of 200 bytes, in a pitch of 256, there and back.

use gpuferry::{Device, Layout};

fn main() -> gpuferry::Result<()> {
    let gpu = Device::auto()?;
    let stream = gpu.stream()?;
    let rows = Layout::<u8>::pitched([64, 200], 256)?;
    let padded: Vec<u8> = (0..64 * 256).map(|i| (i % 251) as u8).collect();

    // The device's rows have a pitch of their own.
    let mut image = gpu.pitched_zeros([64, 200])?;
    let report = stream.copy(rows.over(&padded), &mut image)?;
    println!("{} bytes went into a pitch of {} on {gpu}", report.bytes, image.pitch_bytes());

    let mut result = vec![255; 64 * 256];
    stream.copy(&image, rows.over(&mut result))?;
    for (sent, returned) in padded.chunks(256).zip(result.chunks(256)) {
        assert!(returned[..200] == sent[..200] && returned[200..] == [255; 56]);
    }
    Ok(())
}
