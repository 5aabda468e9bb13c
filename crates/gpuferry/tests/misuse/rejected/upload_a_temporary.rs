fn main() -> gpuferry::Result<()> {
    let gpu = gpuferry::Device::cpu()?;
    let stream = gpu.stream()?;
    let mut buffer = gpu.zeros(1)?;
    stream.scope(|s| {
        let source = gpu.pinned_from(&[1u8])?;
        s.copy(&source, &mut buffer)
    })?;
    Ok(())
}
