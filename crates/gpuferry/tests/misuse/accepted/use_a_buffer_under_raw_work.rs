fn main() -> gpuferry::Result<()> {
    let gpu = gpuferry::Device::cpu()?;
    let stream = gpu.stream()?;
    let mut buffer = gpu.zeros::<u8>(1)?;
    stream.with_raw(|raw| {
        raw.write(&mut buffer)?;
        Ok(())
    })?;
    drop(buffer);
    Ok(())
}
