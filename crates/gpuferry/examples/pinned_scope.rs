//! Copies pinned memory asynchronously, and times the copies with events.

use gpuferry::Device;

fn main() -> gpuferry::Result<()> {
    let gpu = Device::auto()?;
    let stream = gpu.stream()?;
    let input = gpu.pinned_from(&(0..1 << 24).collect::<Vec<u32>>())?;
    let mut output = gpu.pinned_zeros(input.len())?;
    let mut buffer = gpu.zeros(input.len())?;

    // Every call here returns at once. The scope waits at its end, and only then frees `output`.
    let (start, end) = stream.scope(|s| {
        let start = stream.record()?;
        s.copy(&input, &mut buffer)?;
        s.copy(&buffer, &mut output)?;
        Ok((start, stream.record()?))
    })?;

    assert!(*output == *input);
    println!("there and back in {:?} on {gpu}", end.elapsed_since(&start)?);
    Ok(())
}
